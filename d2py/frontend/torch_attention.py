"""PyTorch's fused kernels for attention, in plain operators.

`MultiheadAttention` and `TransformerEncoderLayer` call them when no gradient is needed. They stop
doing so for an exporter, but TorchScript keeps the call, and ONNX has no translation for it.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

PADDING_MASK = 1  # the `mask_type` of a mask that has a row for each sequence, not for each query


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    weight: Tensor,
    bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_attn_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor]:
    q, k, v = (
        F.linear(x, w, b).unflatten(-1, (heads, -1)).transpose(1, 2)
        for x, w, b in zip((query, key, value), weight.chunk(3), bias.chunk(3), strict=True)
    )
    scores = (q * (width // heads) ** -0.5) @ k.transpose(2, 3)
    if mask is not None:
        hidden = mask[:, None, None] if mask_type == PADDING_MASK else mask
        scores = scores.masked_fill(hidden.bool(), -torch.inf)
    shares = scores.softmax(-1)
    result = F.linear((shares @ v).transpose(1, 2).flatten(2), out_weight, out_bias)
    return result, shares.mean(1) if average_attn_weights else shares


def _encoder_layer(x: Tensor, *arguments: Any) -> Tensor:
    attention, (use_gelu, norm_first, epsilon) = arguments[:6], arguments[6:9]
    first_norm, second_norm, widen, narrow = (arguments[i : i + 2] for i in range(9, 17, 2))
    masks = dict(zip(("mask", "mask_type"), arguments[17:]))

    def attend(x: Tensor) -> Tensor:
        return _attention(x, x, x, *attention, **masks)[0]

    def feed_forward(x: Tensor) -> Tensor:
        wide = F.linear(x, *widen)
        return F.linear(F.gelu(wide) if use_gelu else F.relu(wide), *narrow)

    for block, (scale, shift) in ((attend, first_norm), (feed_forward, second_norm)):
        if norm_first:
            x = x + block(F.layer_norm(x, x.shape[-1:], scale, shift, epsilon))
        else:
            x = F.layer_norm(x + block(x), x.shape[-1:], scale, shift, epsilon)
    return x


UNFUSED: dict[Any, Any] = {
    torch.ops.aten._native_multi_head_attention.default: _attention,
    torch.ops.aten._transformer_encoder_layer_fwd.default: _encoder_layer,
}
