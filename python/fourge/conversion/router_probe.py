"""Finds the arguments with which `fourge.route` computes what a model's router does.

Equal values on a sample would prove little if the router could clamp, draw noise or branch on its input.
So it runs under a watch that admits only the few operations of a plain router, and shows its top-k steps.
"""

import copy
import itertools
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from fourge.experts import route

_TOKENS = 64
_PRODUCTS = {"mm", "addmm", "linear"}
_ADMITTED = _PRODUCTS | {
    *("view", "_unsafe_view", "reshape", "t", "transpose", "unsqueeze", "squeeze", "expand", "clone"),
    *("detach", "_to_copy", "to", "type_as", "alias", "zeros_like", "softmax", "_softmax", "sigmoid", "topk"),
    *("max", "sum", "add", "mul", "div", "gather", "scatter", "masked_fill", "bitwise_not"),
}


@dataclass(frozen=True)
class RouterForm:
    top_k: int
    options: dict[str, Any]
    """Keywords of `fourge.route`."""
    has_bias: bool
    """Whether the logits do."""
    selection_bias: str | None
    """The name of that tensor."""
    order: tuple[int, ...]
    """Of the router's results, where logits, weights and ids are 0, 1 and 2."""
    in_fp32: bool
    """Whether the product is in fp32, whatever the type of the model."""
    flattens: bool


class _Watch(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.choices: list[tuple[int, int]] = []
        """How many each top-k step took, and of how many."""
        self.product_types: list[torch.dtype] = []

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = operation.overloadpacket.__name__.removesuffix("_")
        if name not in _ADMITTED:
            raise NotImplementedError(name)
        result = operation(*args, **(kwargs or {}))
        if name in ("topk", "max"):
            self.choices.append((args[1] if name == "topk" else 1, args[0].shape[-1]))
        elif name in _PRODUCTS:
            self.product_types.append(result.dtype)
        return result


def _with_tensors(router: nn.Module, tensors: dict[str, Tensor], training: bool) -> Any:
    twin = copy.copy(router)
    children = {name: _with_tensors(child, {}, training) for name, child in router.named_children()}
    vars(twin).update(_parameters={}, _buffers={}, _modules=children, training=training)
    vars(twin).update(dict.fromkeys([*router._parameters, *router._buffers]) | tensors)
    return twin


def _watched(twin: nn.Module, x: Tensor) -> tuple[tuple[Tensor, ...], _Watch]:
    with _Watch() as watch:
        return twin.forward(x), watch


def _grouping(choices: list[tuple[int, int]]) -> dict[str, int]:
    if len(choices) == 1:
        return {}
    (voters, _), (top_groups, groups), _ = choices
    return {"groups": groups, "top_groups": top_groups, "group_voters": voters} if top_groups < groups else {}


def _spread_out(ids: Tensor, weights: Tensor, logits: Tensor) -> Tensor:
    """The order of a token's slots means nothing."""
    return torch.zeros_like(logits).scatter(1, ids.long(), weights)


def _flattens(twin: nn.Module, x: Tensor, results: tuple[Tensor, ...]) -> bool:
    try:
        return all(map(torch.equal, twin.forward(x.unflatten(0, (2, -1))), results))
    except RuntimeError:
        return False


def _form(router: nn.Module, training: bool) -> RouterForm | None:
    generator = torch.Generator().manual_seed(0)
    shapes = {name: t.shape for name, t in itertools.chain(router.named_parameters(), router.named_buffers())}
    experts, width = shapes.pop("weight")
    extra = [name for name in shapes if name != "bias"]
    if len(extra) > 1 or any(shape != (experts,) for shape in shapes.values()):
        return None
    # Scores that their bias makes negative show a router that marks the unwanted groups with zero.
    tensors = {name: torch.randn(experts, generator=generator) / 4 - 0.75 for name in shapes}
    tensors["weight"] = torch.randn(experts, width, generator=generator) * width**-0.5
    x = torch.randn(_TOKENS, width, generator=generator)
    logits = F.linear(x, tensors["weight"], tensors.get("bias"))

    twin = _with_tensors(router, tensors, training)
    results, watch = _watched(twin, x)
    order = tuple(2 if not one.is_floating_point() else int(not torch.equal(one, logits)) for one in results)
    if type(results) is not tuple or sorted(order) != [0, 1, 2]:
        return None
    weights, ids = (results[order.index(role)] for role in (1, 2))
    narrow = _with_tensors(router, {name: tensor.bfloat16() for name, tensor in tensors.items()}, training)
    narrow_results, narrow_watch = _watched(narrow, x[:2].bfloat16())
    if narrow_watch.product_types != [narrow_results[order.index(0)].dtype]:
        return None

    top_k, bias = ids.shape[1], extra[0] if extra else None
    scales = [1.0, *(float(value) for value in vars(router).values() if type(value) in (int, float))]
    expected = _spread_out(ids, weights, logits)
    for scale, scoring, renormalize in itertools.product(scales, ("softmax", "sigmoid"), (False, True)):
        options: dict[str, Any] = _grouping(watch.choices)
        options |= {"scoring": scoring, "renormalize": renormalize, "scale": scale}
        routing = route(logits, top_k, bias=tensors[bias] if bias else None, **options)
        if torch.allclose(_spread_out(*routing, logits), expected, rtol=2e-5, atol=0):
            in_fp32 = narrow_watch.product_types == [torch.float32]
            flattens = _flattens(twin, x, results)
            return RouterForm(top_k, options, "bias" in tensors, bias, order, in_fp32, flattens)
    return None


def match_router(router: nn.Module) -> RouterForm | None:
    """Reads none of the router's own values, and changes nothing in it."""
    try:
        with torch.device("cpu"), torch.no_grad(), torch.autocast("cpu", enabled=False):
            form = _form(router, training=False)
            return form if form and form == _form(router, training=True) else None
    except Exception:  # an operation that is not admitted, or whatever other people's code raises
        return None
