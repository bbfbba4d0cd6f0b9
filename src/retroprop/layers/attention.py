"""Attention: softmax(q·kᵀ/√d + mask)·v, from matrix products and a softmax."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from retroprop.layers.dense import dense
from retroprop.layers.dropout import dropout
from retroprop.layers.rules import stands_for


def _shares(
    q: Tensor, k: Tensor, added: Tensor | None, p: float, scale: float | None = None, safe: bool = True
) -> Tensor:
    """How much each query takes of each value. If it is `safe`, a query that may see nothing takes nothing."""
    scores = q @ k.mT * (1 / math.sqrt(q.shape[-1]) if scale is None else scale)
    if added is None or not safe:
        shares = torch.softmax(scores if added is None else scores + added, -1)
    else:
        sees = (added > -math.inf).any(-1, keepdim=True)
        shares = torch.softmax(scores + torch.where(sees, added, 0), -1) * sees
    return dropout(shares, p) if p else shares


def _added(hidden: Tensor, like: Tensor) -> Tensor:
    return torch.where(hidden, like.new_full((), -math.inf), 0) if hidden.dtype == torch.bool else hidden


@stands_for(
    functional.scaled_dot_product_attention, draws=lambda q, k, v, attn_mask=None, dropout_p=0, *_, **__: dropout_p
)
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if enable_gqa or (is_causal and attn_mask is not None):
        return NotImplemented
    if is_causal:
        attn_mask = torch.ones(query.shape[-2], key.shape[-2], dtype=torch.bool, device=query.device).tril()
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = _added(~attn_mask, query)
    return _shares(query, key, attn_mask, dropout_p, scale, safe=not is_causal) @ value


@stands_for(functional.multi_head_attention_forward, draws=lambda *given, training=True, **_: training and given[10])
def multi_head_attention(
    query: Tensor, key: Tensor, value: Tensor, size: int, heads: int, *more: Any, **options: Any
) -> Any:
    """As `nn.MultiheadAttention` calls it, on [positions, rows, size]."""
    weight, bias, bias_k, _, add_zero_attention, p, out_weight, out_bias = more
    unusual = (
        bias_k is not None
        or add_zero_attention
        or any(options.get(name) is not None for name in ("static_k", "static_v"))
    )
    if unusual or query.ndim != 3:
        return NotImplemented
    weights = (
        [options[f"{part}_proj_weight"] for part in "qkv"]
        if options.get("use_separate_proj_weight")
        else weight.chunk(3)
    )
    projected = map(dense, (query, key, value), weights, [None] * 3 if bias is None else bias.chunk(3))
    q, k, v = (x.unflatten(-1, (heads, -1)).permute(1, 2, 0, 3) for x in projected)  # [rows, heads, positions, size]
    masks = []
    if (mask := options.get("attn_mask")) is not None:
        masks.append(_added(mask if mask.ndim == 2 else mask.unflatten(0, (-1, heads)), q))
    if (mask := options.get("key_padding_mask")) is not None:
        masks.append(_added(mask, q)[:, None, None])
    wanted = options.get("need_weights", True)
    shares = _shares(
        q, k, sum(masks[1:], masks[0]) if masks else None, p * options.get("training", True), safe=not wanted
    )
    output = dense((shares @ v).permute(2, 0, 1, 3).flatten(-2), out_weight, out_bias)
    return output, None if not wanted else shares.mean(1) if options.get("average_attn_weights", True) else shares
