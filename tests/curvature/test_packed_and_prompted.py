import pytest
import torch
import torch.nn.functional as F

import clkernels as ck
from clkernels.curvature import packing
from tests.curvature.language_models import llama, transformers
from tests.helpers import flat, relative_error

OPTIONS = {"kind": "empirical", "likelihood": "next-token"}
ROWS = [[3, 4, 5, 6], [7, 8], [9, 1, 2], [5, 5, 6]]


def flattened(rows, **options):
    return transformers.DataCollatorWithFlattening(**options)([{"input_ids": row} for row in rows])


def assert_fisher_of_single_sequences(model, batch):
    params, squares = [param for param in model.parameters() if param.requires_grad], []
    for row in map(torch.tensor, ROWS):
        logits = model.eval()(input_ids=row[None]).logits[0, -len(row) : -1]
        loss = F.cross_entropy(logits, row[1:], reduction="sum")
        squares.append(flat(torch.autograd.grad(loss, params, materialize_grads=True)).square())
    found = ck.curvature.diagonal_fisher(model, [batch], **OPTIONS)
    assert relative_error(flat(found.values()), torch.stack(squares).mean(0)) < 1e-4


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"return_flash_attn_kwargs": True, "return_seq_idx": True},
        {"return_position_ids": False, "return_seq_idx": True},
    ],
)
def test_each_packed_sequence_is_a_sample(options):
    batch = flattened(ROWS, **options)
    assert_fisher_of_single_sequences(llama(), batch)
    sequences = packing.sequences_of(batch, packing.packed_lengths(batch))
    again, wanted = packing.packed(sequences[2::-2]), flattened(ROWS[2::-2], **options)
    torch.testing.assert_close(again, wanted, rtol=0, atol=0)


def test_several_packed_rows_and_plain_rows_with_positions():
    batch = {key: part.view(2, 6) for key, part in flattened(ROWS).items()}
    assert_fisher_of_single_sequences(llama(), batch)
    plain = batch | {"position_ids": torch.arange(6).expand(2, 6)}
    assert packing.unpacked(plain) is plain


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["PromptTuning", "PromptEncoder", "PrefixTuning"])
def test_virtual_tokens_have_no_labels(kind):
    peft = pytest.importorskip("peft")
    config = getattr(peft, f"{kind}Config")(task_type="CAUSAL_LM", num_virtual_tokens=3)
    model, batch = peft.get_peft_model(llama(), config), packing.unpacked(flattened(ROWS))
    del batch["position_ids"]
    assert_fisher_of_single_sequences(model, batch)
    with pytest.raises(ValueError, match="likelihood='next-token'"):
        ck.curvature.diagonal_fisher(model, [batch])
