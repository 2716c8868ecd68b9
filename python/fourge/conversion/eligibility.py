"""Decides which layers can be replaced without changing what the model computes."""

from collections.abc import Sequence

import torch
from torch import nn

from fourge.conversion.experts import ExpertsForm, experts_form
from fourge.conversion.module_index import ModuleIndex
from fourge.conversion.routers import is_in_router
from fourge.nn import Linear

_MOST_EXPERTS = 1024
_FLOAT_TYPES = (torch.bfloat16, torch.float16, torch.float32)
# transformers is optional and slow to import, so its classes are known by name.
_DENSE_CLASSES = {
    ("transformers.pytorch_utils", "Conv1D"),
    ("transformers.models.falcon.modeling_falcon", "FalconLinear"),
}


def dense_class(module: nn.Module) -> type[nn.Module] | None:
    for base in type(module).__mro__:
        if base is nn.Linear or (base.__module__, base.__name__) in _DENSE_CLASSES:
            return base
    return None


def is_dense(module: nn.Module) -> bool:
    return dense_class(module) is not None and not isinstance(module, Linear)


def dense_weight(layer: nn.Module) -> torch.Tensor:
    """The weight as [N, K]. Conv1D holds its transpose."""
    weight = layer.get_parameter("weight").detach()
    return weight if isinstance(layer, nn.Linear) else weight.T


def _reason_in_layer(layer: nn.Module) -> str | None:
    if isinstance(layer, Linear):
        return "already quantized"
    base = dense_class(layer)
    if base is None or type(layer).forward is not base.forward or "forward" in vars(layer):
        return "has a forward pass of its own"
    if type(layer._parameters.get("weight")) is not nn.Parameter:
        return "its weight is not a plain parameter"
    if set(layer._parameters) - {"weight", "bias"} or layer._buffers or layer._modules:
        return "holds more than a weight and a bias"
    return None


def _reason_in_model(name: str, index: ModuleIndex) -> str | None:
    names = index.aliases(name)
    if any(isinstance(index.parent(alias), nn.MultiheadAttention) for alias in names):
        return "nn.MultiheadAttention multiplies by its weight without calling it"
    if any(is_in_router(alias, index.model) for alias in names):
        return "it chooses or weighs experts"
    return _reason_in_ties(name, "weight", index)


def _reason_in_ties(name: str, weight: str, index: ModuleIndex) -> str | None:
    for holder in index.aliases(f"{name}.{weight}"):
        if holder.rpartition(".")[0] not in index.aliases(name):
            return f"its weight is tied to {holder}"
    return None


def _reason_in_weight(weight: torch.Tensor, block: int, dimensions: int = 2) -> str | None:
    if weight.dtype not in _FLOAT_TYPES:
        return f"its weight is {weight.dtype}, not bf16, fp16 or fp32"
    if weight.dim() != dimensions or weight.numel() == 0:
        return f"its weight has the shape {list(weight.shape)}"
    if block and weight.shape[-1] % block:
        return f"its input width, {weight.shape[-1]}, is no multiple of {block}"
    # The extremes show any NaN or infinity, where weight.isfinite() would take more memory than the codes.
    if not weight.is_meta and not (weight.amin().isfinite() and weight.amax().isfinite()):
        return "its weight holds a NaN or an infinity"
    return None


def _reason_in_patterns(name: str, index: ModuleIndex, skip: Sequence[str]) -> str | None:
    pattern = index.first_match(name, skip)
    return None if pattern is None else f"matches the skip pattern {pattern!r}"


def reason_to_keep(name: str, index: ModuleIndex, skip: Sequence[str], block: int) -> str | None:
    layer = index.model.get_submodule(name)
    return (
        _reason_in_patterns(name, index, skip)
        or _reason_in_layer(layer)
        or _reason_in_model(name, index)
        or _reason_in_weight(dense_weight(layer), block)
    )


def form_to_convert(
    name: str, index: ModuleIndex, skip: Sequence[str], format: str, block: int
) -> ExpertsForm | str:
    """The form of a module of experts, or else the reason to keep it."""
    module = index.model.get_submodule(name)
    form = _reason_in_patterns(name, index, skip) or experts_form(module, index.parent(name))
    if isinstance(form, str):
        return form
    if format not in ("nvfp4", "mxfp4"):
        return "experts need nvfp4 or mxfp4"
    for weight_name, stack in zip(form.weight_names, form.stacks(module), strict=True):
        if len(stack) > _MOST_EXPERTS:
            return f"has more than {_MOST_EXPERTS} experts"
        if reason := _reason_in_ties(name, weight_name, index) or _reason_in_weight(stack, block, 3):
            return reason
    return form
