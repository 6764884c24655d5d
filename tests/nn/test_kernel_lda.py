import pytest
import torch
import torch.nn.functional as F

import clkernels as ck


def made(random_features=60, **options):
    generator = torch.Generator().manual_seed(0)
    return ck.nn.KernelLDA(5, random_features, generator=generator, **options)


def samples(count):
    generator, labels = torch.Generator().manual_seed(1), torch.arange(count) % 4
    return torch.randn(count, 5, generator=generator) + 2 * F.one_hot(labels, 5), labels


def test_the_products_of_its_features_are_the_kernel():
    rows, lda = samples(30)[0], made(20_000, gamma=0.1)
    features, kernel = lda.expanded(rows), (-0.1 * torch.cdist(rows, rows).square()).exp()
    assert (features @ features.T - kernel).abs().max() < 5 / 20_000**0.5


@pytest.mark.parametrize("count", [40, 200], ids=["fewer rows than features", "more"])
@pytest.mark.parametrize("batch", [7, 200])
def test_any_batches_give_the_scores_of_one_fit(count, batch):
    (rows, labels), lda = samples(count), made(gamma=0.1, ridge=0.02)
    for some in labels.argsort().split(batch):
        lda.update(rows[some], labels[some])
    features = lda.expanded(rows).double()
    means = torch.stack([features[labels == label].mean(0) for label in range(4)])
    centred = features - means[labels]
    precision = count * (centred.T @ centred + 0.02 * torch.eye(60)).inverse()
    gaps = features[:, None] - means
    wanted = -0.5 * ((gaps @ precision) * gaps).sum(2)
    found = lda(rows).double()
    torch.testing.assert_close(found - found[:, :1], wanted - wanted[:, :1], atol=1e-3, rtol=1e-4)


def test_without_a_gamma_the_scale_of_the_features_does_not_matter():
    (rows, labels), small, large = samples(80), made(), made()
    small.update(rows, labels)
    large.update(1000 * rows, labels)
    torch.testing.assert_close(large(1000 * rows), small(rows), atol=1e-2, rtol=1e-3)


def test_one_sample_is_enough_and_a_class_without_any_is_never_predicted():
    lda = made()
    lda.update(torch.zeros(1, 5), torch.tensor([2]))
    assert lda(torch.ones(1, 5)).isfinite().tolist() == [[False, False, True]]
    with pytest.raises(ValueError, match="finite"):
        lda.update(torch.full((1, 5), torch.nan), torch.tensor([0]))


def test_a_loaded_state_goes_on_as_the_original_does_and_apart_from_it():
    (rows, labels), first, second = samples(200), made(), ck.nn.KernelLDA(5, 60)
    first.update(rows[:100], labels[:100])
    second.load_state_dict(first.state_dict())
    for lda in (first, second):
        lda.update(rows[100:], labels[100:])
    assert torch.equal(first(rows), second(rows))
    first.forget()
    first.update(rows[:20], labels[:20])
    (fresh := made()).update(rows[:20], labels[:20])
    assert torch.equal(first(rows), fresh(rows))
