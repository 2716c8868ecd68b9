"""Quantizes the linear layers of a model in place, and fuses its MLPs."""

from collections.abc import Iterable

import torch
from torch import nn

from fourge.conversion import fusion
from fourge.conversion.eligibility import dense_weight, is_dense, reason_to_keep
from fourge.conversion.fusion import fuse, unfuse
from fourge.conversion.lora_state import prepare_for_lora
from fourge.conversion.module_index import ModuleIndex, as_patterns
from fourge.conversion.report import ConversionReport, FusionReport, weight_bytes
from fourge.nn import Linear

__all__ = ["ConversionReport", "FusionReport", "convert", "fuse", "unfuse"]

_FORWARD_HOOK_TABLES = (
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
)


def _quantized_twin(layer: nn.Module, format: str, precision: str) -> Linear:
    bias = layer._parameters.get("bias")
    twin = Linear.from_float(dense_weight(layer), bias, format=format, precision=precision)
    # Taking over the tables themselves keeps the hooks' handles working.
    vars(twin).update({table: getattr(layer, table) for table in _FORWARD_HOOK_TABLES})
    # Models tag their layers with attributes of their own, and read them later.
    vars(twin).update(
        {k: v for k, v in vars(layer).items() if not k.startswith("_") and not hasattr(twin, k)}
    )
    return twin.train(layer.training)


def _leave_pytorch_fast_paths(model: nn.Module) -> None:
    """PyTorch's encoder has kernels that read a layer's weights instead of calling it."""
    for module in model.modules():
        is_encoder = isinstance(module, nn.TransformerEncoder | nn.TransformerEncoderLayer)
        if is_encoder and any(isinstance(child, Linear) for child in module.modules()):
            switch = (
                "use_nested_tensor"
                if isinstance(module, nn.TransformerEncoder)
                else "activation_relu_or_gelu"
            )
            setattr(module, switch, False)


def convert(
    model: nn.Module,
    *,
    format: str = "nvfp4",
    precision: str = "w4a8",
    skip: str | Iterable[str] | None = ("lm_head",),
    fuse: bool | str | Iterable[str] = True,
    fuse_norms: bool = True,
) -> ConversionReport:
    """Replaces each `nn.Linear` and transformers `Conv1D` in `model` with a `fourge.nn.Linear`.

    `skip` names modules to leave alone, with all that they hold. A pattern matches whole parts of a
    dotted name and may hold wildcards: "mlp.gate" matches "layers.0.mlp.gate" but not "mlp.gate_proj".
    A layer that cannot be replaced safely stays too, and the report says why.

    `fuse` chooses the MLPs to fuse: all, none, or those that such patterns match. `fuse_norms` adds the
    norm before each, where that is safe.
    """
    if not isinstance(model, nn.Module):
        raise ValueError(f"convert: model is a {type(model).__name__}, but must be a torch.nn.Module")
    if is_dense(model):
        raise ValueError(
            "convert: model is one layer, which cannot replace itself; use fourge.nn.Linear.from_float"
        )
    # Refuses a bad format or precision before the model changes.
    block = Linear.from_float(
        torch.zeros(1, 32, device="cpu"), format=format, precision=precision
    ).qweight.block
    patterns = as_patterns("convert: skip", skip)
    to_fuse = None if isinstance(fuse, bool) else as_patterns("convert: fuse", fuse)

    index = ModuleIndex(model)
    report = ConversionReport(format, precision, bytes_before=weight_bytes(model))
    # Going by name keeps no reference to a replaced layer, so its weight is freed at once.
    for name in index.first_names(lambda module: is_dense(module) or isinstance(module, Linear)):
        if reason := reason_to_keep(name, index, patterns, block):
            report.skipped[name] = reason
        else:
            index.replace(name, _quantized_twin(model.get_submodule(name), format, precision))
            report.converted.append(name)
    _leave_pytorch_fast_paths(model)
    prepare_for_lora(model)
    if fuse:
        report.fusion = fusion.fuse(model, to_fuse, norms=fuse_norms)
    report.bytes_after = weight_bytes(model)
    return report
