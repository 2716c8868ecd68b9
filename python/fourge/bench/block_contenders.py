"""Fourge's fused norm, gate and MLP, the same in separate stages, and their peers."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fourge
from fourge.bench.block_cases import EPS, MlpCase, NormCase, SwigluCase, adaptive_norm, gate, swiglu
from fourge.bench.linear_contenders import (
    ACTIVATION_BOUND,
    EXACT_BOUND,
    OUTPUT_ROUNDING,
    PEER_8_BIT_BOUND,
    PEER_16_BIT_BOUND,
    compiled,
    cublas_fp8,
    nvfp4_weights,
    plain_weights,
)
from fourge.bench.runner import Contender, Entry

# Against the quantized reference: a different rounding to bf16 flips a code now and then.
QUANTIZED_NORM_BOUND = 0.01
FP8_SUM_BOUND = 0.005
W4A8_GATE_BOUND = 0.07
W4A8_MLP_BOUND = 0.08
W4A8_TOKEN_BOUND = 0.14
W4A16_MLP_BOUND = 0.008


def _through_gate(bound: float) -> float:
    """A gate multiplies two results, so their errors add."""
    return 2 * bound + ACTIVATION_BOUND + OUTPUT_ROUNDING


def _eager(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return function


Runner = Callable[[Callable[..., Tensor]], Callable[..., Tensor]]


def _norm_to_nvfp4(case: NormCase, *, fused: bool) -> Entry:
    one = torch.ones((), device=case.x.device)
    norm = partial(fourge.layer_norm, scale=case.scale, shift=case.shift, eps=EPS)

    def call(x: Tensor) -> Any:
        return norm(x, out_format="nvfp4", out_scale=one) if fused else fourge.quantize(norm(x), "nvfp4", one)

    expected = fourge.quantize(case.expected.bfloat16(), "nvfp4", one).dequantize()
    return Entry(
        [partial(call, x) for x in case.inputs],
        lambda result: case.error(expected, result.dequantize()),
        QUANTIZED_NORM_BOUND,
        bytes_moved=case.x.nbytes + case.x.numel() * 9 // 16,
    )


def _norm_to_bf16(case: NormCase, norm: Callable[[Tensor], Any], tolerance: float) -> Entry:
    calls = [partial(norm, x) for x in case.inputs]
    return Entry(calls, partial(case.error, case.expected), tolerance, bytes_moved=2 * case.x.nbytes)


def _our_plain_norm(case: NormCase) -> Entry:
    norm = partial(fourge.layer_norm, scale=case.scale, shift=case.shift, eps=EPS)
    return _norm_to_bf16(case, norm, OUTPUT_ROUNDING)


def _pytorch_norm(runner: Runner, case: NormCase) -> Entry:
    norm = partial(runner(adaptive_norm), scale=case.scale, shift=case.shift)
    return _norm_to_bf16(case, norm, PEER_16_BIT_BOUND)


def _copy(case: NormCase) -> Entry:
    calls = [x.clone for x in case.inputs]
    return Entry(calls, partial(case.error, case.sample(case.x)), 0, bytes_moved=2 * case.x.nbytes)


def _gate_of_nvfp4(precision: str, case: SwigluCase, *, fused: bool) -> Entry:
    x = fourge.quantize(case.x, "w4a8") if case.prequantized and precision == "w4a8" else case.x

    def call(weight: fourge.QTensor) -> Any:
        if fused:
            return fourge.gated_linear(x, weight, precision=precision)
        return gate(fourge.linear(x, weight, precision=precision))

    if precision == "w4a8":
        bound = W4A8_GATE_BOUND if len(case.x) >= 64 else W4A8_TOKEN_BOUND
    else:
        bound = _through_gate(EXACT_BOUND) if fused else PEER_16_BIT_BOUND
    calls = [partial(call, weight) for weight in nvfp4_weights(case.gate_up)]
    return Entry(calls, partial(case.error, case.expected), bound)


def _gate_of_bf16(case: SwigluCase) -> Entry:
    weights = plain_weights(case.gate_up, torch.bfloat16)
    calls = [partial(fourge.gated_linear, case.x, weight) for weight in weights]
    return Entry(calls, partial(case.error, case.exact(case.x, weights[0])), _through_gate(EXACT_BOUND))


def _gate_of_fp8(case: SwigluCase) -> Entry:
    """With a static scale for the input, as its peer has."""
    layer = case.gate_up
    weights = layer.rotation("fourge-fp8", 8, lambda: fourge.quantize(layer.weight.dequantize(), "fp8"))
    quantize = partial(fourge.quantize, case.x, "fp8", torch.ones((), device=layer.device))
    x = quantize()

    def call(weight: fourge.QTensor) -> Any:
        return fourge.gated_linear(x if case.prequantized else quantize(), weight)

    expected = case.exact(x.dequantize(), weights[0].dequantize())
    calls = [partial(call, weight) for weight in weights]
    return Entry(calls, partial(case.error, expected), _through_gate(FP8_SUM_BOUND))


def _pytorch_swiglu(runner: Runner, case: SwigluCase) -> Entry:
    call = runner(swiglu)
    calls = [partial(call, case.x, weight) for weight in plain_weights(case.gate_up, torch.bfloat16)]
    return Entry(calls, partial(case.error, case.expected), PEER_16_BIT_BOUND)


def _cublas_and_gate(case: SwigluCase, *, fp8: bool) -> Entry:
    product: Callable[[Tensor], Tensor] = partial(F.linear, case.x)
    weights, bound = plain_weights(case.gate_up, torch.bfloat16), PEER_16_BIT_BOUND
    if fp8:
        product, weights = cublas_fp8(case.gate_up, case.x, case.prequantized)
        bound = 2**0.5 * PEER_8_BIT_BOUND
    compiled_gate = compiled(gate)
    calls = [partial(lambda weight: compiled_gate(product(weight)), weight) for weight in weights]
    return Entry(calls, partial(case.error, case.expected), bound)


def _fused_mlp(case: MlpCase, up: fourge.nn.Linear, down: fourge.nn.Linear) -> Callable[[], Tensor]:
    if not case.gated:
        adaptive = nn.LayerNorm(up.in_features, EPS, elementwise_affine=False)
        return partial(fourge.nn.MLP(up, down, norm=adaptive), case.x, case.scale, case.shift)
    norm = nn.RMSNorm(up.in_features, EPS)
    norm.weight = nn.Parameter(case.gain, requires_grad=False)
    return partial(fourge.nn.GatedMLP(up, down, norm=norm), case.x)


def _staged_mlp(case: MlpCase, up: fourge.nn.Linear, down: fourge.nn.Linear) -> Callable[[], Tensor]:
    """Our linear layers, with PyTorch's norm and activation."""
    x = case.x
    if case.gated:
        return lambda: down(gate(up(F.rms_norm(x, x.shape[-1:], case.gain, EPS))))
    return lambda: down(case.up.activate(up(adaptive_norm(x, case.scale, case.shift))))


def _our_mlp(precision: str, case: MlpCase, *, fused: bool) -> Entry:
    ups, downs = (
        [
            fourge.nn.Linear(w, layer.bias, precision=precision, dtype=case.x.dtype)
            for w in nvfp4_weights(layer)
        ]
        for layer in (case.up, case.down)
    )
    calls = list(map(partial(_fused_mlp if fused else _staged_mlp, case), ups, downs))
    if precision == "w4a8":
        bound = W4A8_MLP_BOUND if len(case.x) >= 64 else W4A8_TOKEN_BOUND
    else:
        bound = W4A16_MLP_BOUND if fused else PEER_16_BIT_BOUND
    return Entry(calls, partial(case.error, case.expected), bound)


def _pytorch_mlp(runner: Runner, case: MlpCase) -> Entry:
    call = runner(case.formula)
    pairs = zip(
        plain_weights(case.up, torch.bfloat16), plain_weights(case.down, torch.bfloat16), strict=False
    )
    calls = [partial(call, up, down, case.x, *case.vectors) for up, down in pairs]
    return Entry(calls, partial(case.error, case.expected), PEER_16_BIT_BOUND)


def _ours(name: str, prepare: Callable[[Any], Entry]) -> Contender[Any]:
    return Contender(name, prepare, ours=True, may_refuse=False)


def _in_each_precision(prepare: Callable[..., Entry]) -> list[Contender[Any]]:
    precisions = ("w4a16", "w4a8")
    return [_ours(name, partial(prepare, name, fused=True)) for name in precisions] + [
        Contender(f"staged-{name}", partial(prepare, name, fused=False)) for name in precisions
    ]


def _pytorch(prepare: Callable[..., Entry]) -> list[Contender[Any]]:
    return [
        Contender("eager-bf16", partial(prepare, _eager)),
        Contender("compiled-bf16", partial(prepare, compiled)),
    ]


NORM_CONTENDERS = [
    _ours("nvfp4", partial(_norm_to_nvfp4, fused=True)),
    _ours("bf16", _our_plain_norm),
    Contender("staged-nvfp4", partial(_norm_to_nvfp4, fused=False)),
    *_pytorch(_pytorch_norm),
    Contender("copy", _copy),
]
SWIGLU_CONTENDERS = [
    _ours("bf16", _gate_of_bf16),
    _ours("fp8", _gate_of_fp8),
    *_in_each_precision(_gate_of_nvfp4),
    *_pytorch(_pytorch_swiglu),
    Contender("cublas-bf16+gate", partial(_cublas_and_gate, fp8=False)),
    Contender("cublas-fp8+gate", partial(_cublas_and_gate, fp8=True)),
]
MLP_CONTENDERS = [*_in_each_precision(_our_mlp), *_pytorch(_pytorch_mlp)]
