"""Puts `fourge.route` in the place of a router's many small kernels, where it computes the same."""

import ast
import functools
import inspect
import re
import textwrap
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fourge.conversion.experts import is_experts
from fourge.conversion.fused_classes import own_class, subclass
from fourge.conversion.module_index import ModuleIndex
from fourge.conversion.report import FusionReport
from fourge.conversion.router_probe import RouterForm, match_router
from fourge.experts import route
from fourge.nn.moe import Experts, MoE

_ROUTER_NAME = re.compile(r"router|^w?g(ate)?$|_gate$|^gating")

Settings = tuple[tuple[str, Any], ...]


def _routers_in(block: nn.Module) -> list[str]:
    """Names are enough here: they decide only what stays unquantized, and what is worth a closer look."""
    children = dict(block.named_children())
    if "experts" not in children and not any(map(is_experts, children.values())):
        return []
    return [name for name in children if _ROUTER_NAME.search(name)]


def is_in_router(name: str, model: nn.Module) -> bool:
    parts = name.split(".")
    return any(
        part in _routers_in(model.get_submodule(".".join(parts[:depth])))
        for depth, part in enumerate(parts)
        if _ROUTER_NAME.search(part)
    )


def _settings(router: nn.Module) -> Settings:
    plain = bool | int | float | str | None
    public = ((name, value) for name, value in vars(router).items() if not name.startswith("_"))
    return tuple((name, value) for name, value in public if name != "training" and isinstance(value, plain))


def _applies(router: Any, form: RouterForm, settings: Settings, x: Tensor) -> bool:
    return (
        (x.dim() == 2 or form.flattens)
        and (form.in_fp32 or x.dtype == router.weight.dtype)
        and not torch._C._is_any_autocast_enabled()
        and all(getattr(router, name) == value for name, value in settings)
    )


@functools.cache
def _router_class(base: type[nn.Module]) -> type[nn.Module]:
    """A subclass, since transformers finds the modules that give `router_logits` by their class."""

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        form, settings = self._fused_router
        if len(args) != 1 or kwargs or not _applies(self, form, settings, args[0]):
            return base.forward(self, *args, **kwargs)
        x, weight, bias = args[0].flatten(0, -2), self.weight, self.bias if form.has_bias else None
        if form.in_fp32:
            x, weight, bias = x.float(), weight.float(), None if bias is None else bias.float()
        logits = F.linear(x, weight, bias)
        selection_bias = getattr(self, form.selection_bias) if form.selection_bias else None
        ids, weights = route(logits, form.top_k, bias=selection_bias, **form.options)
        return tuple((logits, weights, ids)[role] for role in form.order)

    return subclass(_router_class, base, forward=forward)


def _calls(node: ast.AST, child: str) -> bool:
    return isinstance(node, ast.Call) and ast.unparse(node.func) == f"self.{child}"


def _only_experts_read(block: nn.Module, router: str, experts: str, form: RouterForm) -> bool:
    """Our ids are int32 and our weights fp32, in an order of their own, which other code might not take."""
    try:
        nodes = list(ast.walk(ast.parse(textwrap.dedent(inspect.getsource(own_class(block).forward)))))
    except (OSError, TypeError):
        return False
    targets = [node.targets for node in nodes if isinstance(node, ast.Assign) and _calls(node.value, router)]
    if len(targets) != 1 or sum(_calls(node, router) for node in nodes) != 1:
        return False
    results = [ast.unparse(result) for result in getattr(targets[0][0], "elts", ())]
    if len(results) != 3:
        return False
    weights, ids = (results[form.order.index(role)] for role in (1, 2))
    harmless: list[ast.expr] = []
    for node in nodes:
        if isinstance(node, ast.Call) and _calls(node, experts):
            harmless += [*node.args, *(keyword.value for keyword in node.keywords)]
        elif isinstance(node, ast.Return) and isinstance(node.value, ast.Tuple):
            harmless += [one for one in node.value.elts if ast.unparse(one) == weights]
    reads = (node for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load))
    return all(node in harmless for node in reads if node.id in (weights, ids))


def _try_to_fuse(
    block: nn.Module, name: str, experts: str, known: dict[Any, RouterForm | None]
) -> str | None:
    """Returns the reason if the router stays as it is. `known` saves probing every layer's alike."""
    router = block.get_submodule(name)
    if "_fused_router" in vars(router):
        return None
    if "forward" in vars(router) or "forward" in vars(block):
        return "it has a patched forward pass"
    tensors = (*router.named_parameters(), *router.named_buffers())
    shapes = tuple((key, tensor.shape) for key, tensor in tensors)
    key = (type(router), _settings(router), shapes, id(getattr(router, "config", None)), repr(router))
    if key not in known:
        known[key] = match_router(router)
    if (form := known[key]) is None:
        return "it is not one that fourge.route computes"
    if not _only_experts_read(block, name, experts, form):
        return "its block does more with the routing than pass it to the experts"
    vars(router)["_fused_router"] = form, _settings(router)
    router.__class__ = _router_class(own_class(router))
    return None


def _is_chosen(index: ModuleIndex, name: str, patterns: Sequence[str] | None) -> bool:
    return patterns is None or index.first_match(name, patterns) is not None


def fuse_routers(model: nn.Module, patterns: Sequence[str] | None, report: FusionReport) -> None:
    """Of the routers beside `fourge.nn.Experts`: all, or those that the patterns match."""
    index = ModuleIndex(model)
    known: dict[Any, RouterForm | None] = {}
    for name in index.first_names(lambda module: isinstance(module, Experts)):
        block, prefix = index.parent(name), name[: name.rfind(".") + 1]
        routers = [] if isinstance(block, MoE) else _routers_in(block)
        for router in routers:
            # A shared expert's gate is no router.
            if router.endswith("_gate") or not _is_chosen(index, prefix + router, patterns):
                continue
            if reason := _try_to_fuse(block, router, name.removeprefix(prefix), known):
                report.own_routers[prefix + router] = reason
            else:
                report.routers.append(prefix + router)


def unfuse_routers(model: nn.Module, patterns: Sequence[str] | None) -> None:
    index = ModuleIndex(model)
    for name, router in model.named_modules():
        if "_fused_router" in vars(router) and _is_chosen(index, name, patterns):
            router.__class__ = own_class(router)
            del vars(router)["_fused_router"]
