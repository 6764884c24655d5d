from torch import Tensor

from clkernels.backends.reference.rows import product, result_dtype


def project_keys(keys: Tensor, basis: Tensor) -> Tensor:
    wide, basis = (tensor.to(result_dtype(keys, basis)) for tensor in (keys, basis))
    return (wide - product(product(wide, basis.T), basis)).to(keys.dtype).contiguous()
