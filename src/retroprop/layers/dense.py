"""The dense layer, s = x·Wᵀ + u, and the matrix products. The book's own form is in backprop/delta.py."""

from torch import Tensor
from torch.nn import functional

from retroprop.layers.rules import backward_of, stands_for


@stands_for(functional.linear)
def dense(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if weight.ndim != 2:
        return NotImplemented
    sums = (input.reshape(-1, input.shape[-1]) @ weight.T).reshape(*input.shape[:-1], -1)
    return sums if bias is None else sums + bias


# a = x·w:  ∂E/∂x = e·wᵀ,  ∂E/∂w = xᵀ·e
backward_of("mm bmm", lambda e, a, x, w: e @ w.mT, lambda e, a, x, w: x.mT @ e)
backward_of("mv", lambda e, a, w, x: e.unsqueeze(-1) * x, lambda e, a, w, x: w.T @ e)
backward_of("dot", lambda e, a, x, y: e * y, lambda e, a, x, y: e * x)
# a = β·u + α·x·w
backward_of(
    "addmm baddbmm",
    lambda e, a, u, x, w, beta=1, alpha=1: beta * e,
    lambda e, a, u, x, w, beta=1, alpha=1: alpha * e @ w.mT,
    lambda e, a, u, x, w, beta=1, alpha=1: alpha * x.mT @ e,
)
