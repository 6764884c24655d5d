import pytest
import torch

import clkernels as ck

ONES = torch.ones(6)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "op",
    [
        lambda x: ck.multi_dot([x], [ONES]),
        lambda x: ck.multi_gram([[x], [ONES]]),
        lambda x: ck.multi_add_([x.clone()], [ONES]),
        lambda x: ck.quadratic_penalty([x], [ONES], [ONES]),
        lambda x: ck.quadratic_penalty([ONES], [ONES], [ONES], weight=x.sum()),
        lambda x: ck.quadratic_penalty_([ONES.clone()], [x], [ONES], [ONES]),
    ],
)
def test_a_list_op_refuses_a_tangent_and_serves_other_tensors(op):
    with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
        torch.func.jvp(op, (ONES,), (ONES,))
    with torch.autograd.forward_ad.dual_level():
        assert ck.multi_dot([ONES], [ONES]) == 6
