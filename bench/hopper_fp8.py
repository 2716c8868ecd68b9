"""The rounding that w4a8 does on Hopper, in plain PyTorch, to judge its accuracy without that GPU."""

import torch
from torch import Tensor, nn

import fourge

TOKEN_PEAK = 256.0


def _e4m3(values: Tensor) -> Tensor:
    return values.clamp(-448, 448).to(torch.float8_e4m3fn).float()


def round_tokens(x: Tensor) -> Tensor:
    """Each token is scaled to a peak of 256 and rounded to E4M3."""
    scale = x.abs().amax(-1, keepdim=True).float().clamp_min(2**-100) / TOKEN_PEAK
    return _e4m3(x / scale) * scale


def round_weight(weight: fourge.QTensor) -> Tensor:
    """Each code times its block scale is moved into E4M3's range, and rounded.

    The factor is 4/3 of a power of two, which makes 1.5, 3 and 6 times a scale exact. The kernel picks the
    power from the largest block scale that it has met so far in the row. This takes the whole row's largest,
    which is never more accurate.
    """
    largest = weight.linear_scales().view(torch.float8_e4m3fn).float().amax(-1, keepdim=True)
    power = torch.where(largest > 7, 2.0**-3, torch.where(largest > 7 / 16, 2.0**3, 2.0**7))
    unscaled = fourge.QTensor.from_parts(weight.codes, weight.scales, scale_layout="tiled").dequantize()
    return _e4m3(unscaled * (4 * power) / 3) * 0.75 / power * weight.global_scale[..., None]


class EmulatedLinear(nn.Module):
    """Multiplies by a plain fp32 weight, after optionally rounding the tokens as Hopper does."""

    def __init__(self, layer: fourge.nn.Linear, *, weights: bool, tokens: bool) -> None:
        super().__init__()
        self.weight = round_weight(layer.qweight) if weights else layer.qweight.dequantize()
        self.bias = layer.bias
        self.tokens = tokens

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.linear(round_tokens(x) if self.tokens else x, self.weight, self.bias)
