import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import clkernels as ck
from clkernels.backends.reference import philox
from tests.helpers import DTYPES, LAYOUTS, laid_out, relative_error

FORMATS = [torch.contiguous_format, torch.channels_last]


def pixels(*shape):
    return torch.randint(256, shape, dtype=torch.uint8)


def one_by_one(images, padding, flip, rng):
    """The documented layout of the random words, with torch's own padding and slicing."""
    words = philox.words(rng.cpu(), 0, philox.NOISE, 0, 4 * len(images)).view(-1, 4).tolist()
    out, (height, width) = images.cpu().double() / 255, images.shape[2:]
    for image, (first, second, third, _) in zip(out, words, strict=True):
        top, left = (word * (2 * padding + 1) >> 32 for word in (first, second))
        crop = F.pad(image, [padding] * 4)[:, top : top + height, left : left + width]
        image.copy_(crop.flip(2) if flip and third >> 31 else crop)
    return out


@given(
    shape=st.tuples(st.integers(1, 4), st.integers(1, 20), st.sampled_from([1, 5, 16, 21, 40])),
    sources=st.lists(
        st.tuples(st.sampled_from([*LAYOUTS, "NHWC"]), st.none() | st.integers(0, 3)),
        min_size=1,
        max_size=10,
    ),
    padding=st.integers(0, 6),
    flip=st.booleans(),
    dtype=st.sampled_from(DTYPES),
    layout=st.sampled_from(FORMATS),
)
def test_any_shapes_strides_and_formats(device, shape, sources, padding, flip, dtype, layout):
    images, rows = [], []
    for order, count in sources:
        own = laid_out(pixels(3, *shape).to(device), order)
        images.append(own.contiguous(memory_format=FORMATS[1]) if order == "NHWC" else own)
        rows.append(None if count is None else torch.randint(3, (2 * count,), device=device)[::2])
    mean, std = 0.5 + torch.rand(2, shape[0])
    rng = torch.tensor([7, 1 << 40], device=device)
    chosen = torch.cat([x if r is None else x[r] for x, r in zip(images, rows, strict=True)])
    expected = (one_by_one(chosen, padding, flip, rng) - mean[:, None, None]) / std[:, None, None]
    options = {"padding": padding, "flip": flip, "dtype": dtype, "memory_format": layout}
    found = ck.assemble_batch(
        images, rows, mean=mean.tolist(), std=std.to(device), rng=rng, **options
    )
    assert (found.dtype, found.is_contiguous(memory_format=layout)) == (dtype, True)
    assert relative_error(found, expected) < max(1e-6, torch.finfo(dtype).eps / 2)
    assert rng.tolist() == [7, (1 << 40) + (padding > 0 or flip)]


@pytest.mark.parametrize("layout", FORMATS)
def test_a_batch_of_many_chunks_on_several_threads(device, layout):
    images, rng = pixels(70, 3, 33, 47).to(device), torch.tensor([1, 2], device=device)
    expected = one_by_one(images, 4, True, rng)
    found = ck.assemble_batch(images, padding=4, flip=True, rng=rng, memory_format=layout)
    assert relative_error(found, expected) < 1e-6


def test_every_byte_is_what_torch_makes_of_it_to_the_last_bit(device):
    images = torch.arange(256, dtype=torch.uint8).view(1, 1, 16, 16)
    mean, std = torch.tensor([[0.4914], [0.247]])
    if device.type == "cpu":  # on a GPU torch multiplies by 1/255
        assert torch.equal(ck.assemble_batch(images), images / 255)
        assert torch.equal(
            ck.assemble_batch(images, mean=mean, std=std), (images / 255 - mean) / std
        )
    assert ck.assemble_batch(images.to(device)).max() == 1


def test_each_call_draws_afresh_and_a_seed_repeats(device):
    images = pixels(20, 1, 8, 8).to(device)

    def two_calls():
        torch.manual_seed(1)
        return torch.stack([ck.assemble_batch(images, padding=2) for _ in range(2)])

    assert torch.equal(two_calls(), two_calls())
    assert not torch.equal(*two_calls())


@pytest.mark.parametrize("shape", [(0, 3, 4, 4), (2, 0, 4, 4), (2, 3, 0, 4), (2, 3, 4, 0)])
def test_nothing_to_assemble(device, shape):
    assert ck.assemble_batch(pixels(*shape).to(device), padding=1, flip=True).shape == shape


def test_opcheck_and_compile(fused_device):
    images = pixels(40, 3, 8, 8).to(fused_device)
    rows, rng = (torch.tensor(own, device=fused_device) for own in ([3, 1], [5, 0]))
    arguments = (
        [images, images],
        [None, rows],
        None,
        None,
        2,
        True,
        rng.clone(),
        torch.float32,
        True,
    )
    torch.library.opcheck(torch.ops.clkernels.assemble_batch.default, arguments)

    def assemble(rows, rng):
        return ck.assemble_batch(images, rows, mean=(0.1, 0.2, 0.3), padding=2, rng=rng)

    compiled, twin = torch.compile(assemble, fullgraph=True, backend="aot_eager"), rng.clone()
    for count in (32, 7):
        rows = torch.randperm(40, device=fused_device)[:count]
        assert torch.equal(compiled(rows, rng), assemble(rows, twin))
    assert rng.tolist() == [5, 2]


@pytest.mark.large
def test_a_row_past_two_to_the_31(fused_device):
    images = torch.empty((1 << 21) + 1, 1, 32, 32, dtype=torch.uint8, device=fused_device)
    images[-1] = 51
    rows = torch.tensor([1 << 21], device=fused_device)
    assert relative_error(ck.assemble_batch(images, rows), torch.full((1, 1, 32, 32), 0.2)) < 1e-6


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rows": torch.tensor([0, 4])}, "runs from 0 to 4, but there are 4 images"),
        ({"rows": torch.tensor([-1])}, "runs from -1"),
        ({"rows": torch.tensor([0.0])}, r"rows\[0\] is torch.float32"),
        ({"rows": [None, None]}, "rows has 2 entries"),
        ({"images": torch.zeros(4, 3, 2, 2)}, r"images\[0\] is torch.float32"),
        ({"images": pixels(4, 2, 2)}, r"must be \[N, C, H, W\]"),
        ({"images": [pixels(1, 3, 2, 2), pixels(1, 3, 2, 3)]}, r"images\[1\] has shape"),
        ({"mean": (0.5,)}, r"mean has shape \(1,\)"),
        ({"std": (1, 0, 1)}, "std must be positive"),
        ({"padding": -1}, "padding"),
        ({"dtype": torch.int32}, "floating-point"),
        ({"mean": torch.zeros(3, device="meta")}, "is on meta"),
    ],
)
def test_bad_input_is_named_before_anything_is_written(change, message):
    rng = torch.tensor([1, 0])
    with pytest.raises((ValueError, TypeError), match=message):
        ck.assemble_batch(**{"images": pixels(4, 3, 2, 2), "flip": True, "rng": rng} | change)
    assert rng.tolist() == [1, 0]
