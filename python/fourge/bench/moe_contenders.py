"""Fourge's mixture of experts and its peers, each from the routing to the weighted sum."""

import copy
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import fourge
from fourge.bench.linear_cases import SAMPLED_TOKENS, Weight
from fourge.bench.linear_contenders import PEER_16_BIT_BOUND, compiled, humming_layer
from fourge.bench.moe_cases import MoeCase, Projection
from fourge.bench.runner import Contender, Entry
from fourge.nn.expert_formula import ExpertFormula

# Of 64 tokens together, and of fewer. In w4a4 the reference rounds alike, but a code may still flip.
BOUNDS = {"w4a16": (0.008, 0.008), "w4a8": (0.08, 0.14), "w4a4": (0.02, 0.05)}
PEER_8_BIT_BOUND = 0.14

PlainProjection = tuple[Tensor, Tensor | None]


def _entry(
    case: MoeCase,
    call: Callable[[Weight, Tensor], Tensor],
    weights: tuple[str, float, Callable[[], Weight]],
    tolerance: float,
    w4a4: bool = False,
) -> Entry:
    """`weights` is the name of their form, their bits an element, and a function that makes a copy."""

    def with_routing(weight: Weight, ids: Tensor, routing: int) -> tuple[Tensor, int]:
        return call(weight, ids), routing

    calls = [
        partial(with_routing, weight, case.ids(routing), routing)
        for weight, routing in case.rotation(*weights)
    ]
    return Entry(calls, partial(case.error, w4a4=w4a4), tolerance, case.weight_bytes(weights[1]))


def _fourge(precision: str, config: str | None, case: MoeCase) -> Entry:
    layer, format = case.layer, case.layer.shape.format
    x: Tensor | fourge.QTensor = case.x
    if case.prequantized and precision == "w4a8":
        x = fourge.quantize(case.x, "w4a8")
    elif case.prequantized and precision == "w4a4":
        x = fourge.quantize(case.x, format, per_row=format == "nvfp4")

    def call(projections: tuple[Projection, Projection], ids: Tensor) -> Tensor:
        up, down = projections
        result: Tensor = fourge.moe(
            x, up.weight, down.weight, ids, case.weights, gate_up_bias=up.bias, down_bias=down.bias,
            precision=precision, config=config, **layer.keywords,
        )  # fmt: skip
        return result

    weights = ("fourge", layer.bits, partial(copy.deepcopy, (layer.up, layer.down)))
    return _entry(case, call, weights, BOUNDS[precision][len(case.x) < SAMPLED_TOKENS], precision == "w4a4")


def ours(precision: str, config: str | None = None) -> Contender[MoeCase]:
    name = precision if config is None else f"{precision}@{config}"
    return Contender(name, partial(_fourge, precision, config), ours=True, may_refuse=config is not None)


def grouped_moe(
    formula: ExpertFormula,
    x: Tensor,
    up: PlainProjection,
    down: PlainProjection,
    ids: Tensor,
    weights: Tensor,
) -> Tensor:
    experts, pairs = ids.flatten().sort()
    all_experts = torch.arange(len(up[0]), dtype=ids.dtype, device=ids.device)
    ends = torch.searchsorted(experts, all_experts, right=True, out_int32=True)

    def project(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        product = F.grouped_mm(rows, weight.mT, offs=ends)
        return product if bias is None else product + bias[experts]

    terms = project(formula.plain(project(x[pairs // ids.shape[1]], *up)), *down)
    places = torch.empty_like(pairs).scatter_(0, pairs, torch.arange(len(pairs), device=ids.device))
    return (terms[places.view(ids.shape)] * weights.to(x.dtype)[..., None]).sum(1)


def _grouped(case: MoeCase, *, compile: bool) -> Entry:
    layer = case.layer
    size = 2 * layer.expert_size * layer.shape.experts
    if case.x.is_cuda and size > torch.cuda.get_device_properties(layer.device).total_memory / 2:
        raise MemoryError(f"{layer.shape.name} takes {size / 1e9:.0f} GB in bf16, over half of the GPU")
    function = compiled(grouped_moe) if compile else grouped_moe

    def expand() -> list[PlainProjection]:
        return [(weight.dequantize(torch.bfloat16), bias) for weight, bias in (layer.up, layer.down)]

    def call(projections: list[PlainProjection], ids: Tensor) -> Tensor:
        up, down = projections
        return function(layer.shape.formula, case.x, up, down, ids, case.weights)

    return _entry(case, call, ("bf16", 16, expand), PEER_16_BIT_BOUND)


def _humming(case: MoeCase, *, fp8: bool) -> Entry:
    from fourge.bench.humming_moe import HummingMoe  # needs Humming and Triton

    layer = case.layer

    def repack() -> HummingMoe:
        up, down = (humming_layer(*projection, fp8=fp8) for projection in (layer.up, layer.down))
        return HummingMoe(up, down, layer.shape.formula)

    weights = ("humming-fp8" if fp8 else "humming", layer.bits, repack)
    bound = PEER_8_BIT_BOUND if fp8 else PEER_16_BIT_BOUND
    return _entry(case, lambda moe, ids: moe(case.x, ids, case.weights), weights, bound)


_GROUPED = Contender("grouped-bf16", partial(_grouped, compile=False))

PEERS: dict[str, list[Contender[MoeCase]]] = {
    "cuda": [
        _GROUPED,
        Contender("compiled-bf16", partial(_grouped, compile=True)),
        Contender("humming-w4a16", partial(_humming, fp8=False), package="humming"),
        Contender("humming-w4a8", partial(_humming, fp8=True), package="humming"),
    ],
    "cpu": [_GROUPED],
}
