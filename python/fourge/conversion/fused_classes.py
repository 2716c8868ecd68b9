"""Subclasses of a model's own classes, whose forward pass is fused whenever that computes the same.

A module changes only its class, so its names, hooks and attributes all stay, and fusion can be undone.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from fourge.conversion.block_forward import fused_forward
from fourge.conversion.fused_mlp import FusedMlp, FusedNorm, is_watched


def own_class(module: nn.Module) -> Any:
    """The class that the module had before it was fused."""
    return vars(type(module)).get("_unfused_class", type(module))


def _blank(make_class: Callable[..., type[nn.Module]], *arguments: Any) -> nn.Module:
    return object.__new__(make_class(*arguments))


def subclass(
    make_class: Callable[..., type[nn.Module]], base: type[nn.Module], *arguments: Any, **members: Any
) -> type[nn.Module]:
    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        """Pickle cannot find the subclass by name, so it is told how to make it."""
        return _blank, (make_class, base, *arguments), self.__getstate__()

    # Models find their parts by the names of their classes.
    members |= {"__module__": base.__module__, "__reduce_ex__": reduce, "_unfused_class": base}
    return type(base.__name__, (base,), members)


@functools.cache
def mlp_class(base: type[nn.Module]) -> type[nn.Module]:
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        # A slice of an nn.Sequential is a new module of the same class, which was never fused.
        fused: FusedMlp | None = getattr(self, "_fused_mlp", None)
        if fused and len(args) == 1 and not kwargs and isinstance(args[0], Tensor) and fused.stands_for(self):
            return fused.run(args[0], args[0].dtype)
        return base.forward(self, *args, **kwargs)

    return subclass(mlp_class, base, forward=forward)


def _norm_then_mlp(block: Any, norm_name: str, mlp_name: str, x: Tensor, *modulation: Tensor) -> Any:
    norm, mlp = getattr(block, norm_name), getattr(block, mlp_name)
    fused_norm: FusedNorm | None = getattr(block, "_fused_norms", {}).get(mlp_name)
    fused_mlp: FusedMlp | None = getattr(mlp, "_fused_mlp", None)
    if (
        fused_norm
        and fused_mlp
        and not is_watched(mlp)
        and fused_norm.stands_for(norm, x, modulation)
        and fused_mlp.stands_for(mlp)
    ):
        return fused_norm.run(fused_mlp, x, *modulation)
    return mlp(norm(x) * (1 + modulation[0]) + modulation[1] if modulation else norm(x))


@functools.cache
def block_class(base: type[nn.Module], mlps: frozenset[str]) -> type[nn.Module]:
    found = fused_forward(base.forward, mlps)
    if found is None:  # a pickle may meet another version of the model's source
        return base
    return subclass(block_class, base, mlps, forward=found[0], _norm_then_mlp=_norm_then_mlp)
