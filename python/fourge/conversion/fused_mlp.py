"""The fused form of one MLP of a model, and the checks that it still stands for that MLP."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fourge.nn import Linear
from fourge.nn.joined import JoinedRows
from fourge.nn.mlp import Activation
from fourge.nn.norm import Norm
from fourge.qtensor import QTensor

Children = tuple[tuple[str, nn.Module, "Children"], ...]


def children_of(module: nn.Module) -> Children:
    return tuple(
        (name, child, children_of(child)) for name, child in module._modules.items() if child is not None
    )


def is_watched(module: nn.Module) -> bool:
    """Whether calling the module would do more than its class says."""
    return bool(module._forward_hooks or module._forward_pre_hooks) or "forward" in module.__dict__


def all_modules_are_watched() -> bool:
    tables = torch.nn.modules.module
    return bool(tables._global_forward_hooks or tables._global_forward_pre_hooks)


def _are_unchanged(module: nn.Module, children: Children) -> bool:
    present = module._modules
    if len(present) != len(children):
        return False
    for name, child, its_children in children:
        if present.get(name) is not child or is_watched(child) or not _are_unchanged(child, its_children):
            return False
        if child.training and isinstance(child, nn.Dropout) and child.p > 0:
            return False
    return True


@dataclass(eq=False)
class FusedMlp:
    first: list[Linear]
    """The model's first layer, or its gate and up projection."""
    up: Linear | JoinedRows
    """The one layer that holds their weights."""
    down: Linear
    activation: Activation
    children: Children

    def stands_for(self, mlp: nn.Module) -> bool:
        """Hooks, adapters and dropout come and go after conversion, so every call asks."""
        layers_agree = self.first[0].can_share_product(self.first[-1])
        return layers_agree and not all_modules_are_watched() and _are_unchanged(mlp, self.children)

    def run(self, x: Tensor | QTensor, dtype: torch.dtype) -> Tensor:
        return self.down.forward(self.activation.product(x, self.first[0], self.up, dtype))


def _modulates(vector: object, x: Tensor) -> bool:
    """Whether multiplying by `vector` keeps the shape and type of x."""
    if not isinstance(vector, Tensor) or vector.dtype != x.dtype or not 1 <= vector.dim() <= x.dim():
        return False
    sizes = zip(vector.shape[::-1], x.shape[::-1], strict=False)
    return vector.shape[-1] == x.shape[-1] and all(size in (1, full) for size, full in sizes)


@dataclass(eq=False)
class FusedNorm:
    module: nn.Module
    formula: Norm

    def stands_for(self, norm: nn.Module, x: Tensor, modulation: tuple[Tensor, ...]) -> bool:
        weight = norm._parameters.get("weight")
        if norm is not self.module or is_watched(norm) or (weight is not None and weight.dtype != x.dtype):
            return False
        return all(_modulates(vector, x) for vector in modulation)

    def run(
        self, mlp: FusedMlp, x: Tensor, scale: Tensor | None = None, shift: Tensor | None = None
    ) -> Tensor:
        operand = self.formula.operand(self.module, x, scale, shift, mlp.first[0])
        return mlp.run(operand, x.dtype)
