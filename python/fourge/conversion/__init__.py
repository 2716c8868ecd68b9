"""Quantizes the linear layers and experts of a model in place, and fuses its MLPs and routers."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from fourge.conversion import fusion
from fourge.conversion.adapters import prepare_for_lora
from fourge.conversion.eligibility import dense_weight, form_to_convert, is_dense, reason_to_keep
from fourge.conversion.experts import ExpertsForm, is_experts, replace_experts
from fourge.conversion.guard import refuse_framework_saving
from fourge.conversion.module_index import ModuleIndex, as_patterns
from fourge.conversion.report import ConversionReport, FusionReport, weight_bytes
from fourge.conversion.routers import fuse_routers, unfuse_routers
from fourge.conversion.shared_scales import scale_groups, shared_global_scale
from fourge.nn import Experts, Linear
from fourge.nn.linear import aligned
from fourge.qtensor import quantize

__all__ = ["ConversionReport", "FusionReport", "convert", "fuse", "unfuse"]

_FORWARD_HOOK_TABLES = (
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
)


def inherit(twin: nn.Module, module: nn.Module) -> None:
    """Gives `twin` the hooks, attributes and mode of the module that it replaces."""
    # Taking over the tables themselves keeps the hooks' handles working.
    vars(twin).update({table: getattr(module, table) for table in _FORWARD_HOOK_TABLES})
    # Models tag their layers with attributes of their own, and read them later.
    vars(twin).update(
        {k: v for k, v in vars(module).items() if not k.startswith("_") and not hasattr(twin, k)}
    )
    twin.train(module.training)


def quantized_twin(layer: nn.Module, format: str, precision: str, scale: Tensor | None) -> Linear:
    weight = aligned(dense_weight(layer))
    # Each layer owns its scale: safetensors refuses shared memory, and a state may load other values.
    qweight = quantize(weight, format, None if scale is None else scale.to(weight.device, copy=True))
    twin = Linear(qweight, layer._parameters.get("bias"), precision=precision, dtype=weight.dtype)
    inherit(twin, layer)
    return twin


def _quantized_experts(module: nn.Module, form: ExpertsForm, format: str, precision: str) -> Experts:
    gate_up, down = (quantize(aligned(stack), format, stacked=True) for stack in form.stacks(module))
    biases = zip(("gate_up_bias", "down_bias"), map(module.get_parameter, form.bias_names), strict=False)
    twin = form.build(gate_up, down, precision=precision, **dict(biases))
    inherit(twin, module)
    return twin


# Going by name keeps no reference to a replaced module, so its weights are freed at once.


def _convert_layers(index: ModuleIndex, skip: Sequence[str], block: int, report: ConversionReport) -> None:
    layer_of = index.model.get_submodule
    for name in index.first_names(lambda module: is_dense(module) or isinstance(module, Linear)):
        if reason := reason_to_keep(name, index, skip, block):
            report.skipped[name] = reason
        else:
            report.converted.append(name)
    for group in scale_groups(report.converted):
        scale = shared_global_scale([dense_weight(layer_of(name)) for name in group], report.format)
        for name in group:
            index.replace(name, quantized_twin(layer_of(name), report.format, report.precision, scale))


def _convert_experts(index: ModuleIndex, skip: Sequence[str], block: int, report: ConversionReport) -> None:
    for name in index.first_names(is_experts):
        form = form_to_convert(name, index, skip, report.format, block)
        if isinstance(form, str):
            report.skipped_experts[name] = form
        else:
            twin = _quantized_experts(index.model.get_submodule(name), form, report.format, report.precision)
            replace_experts(index, name, twin)
            report.experts.append(name)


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


def fuse(model: nn.Module, only: str | Iterable[str] | None = None, *, norms: bool = True) -> FusionReport:
    """Fuses a converted model in place: its MLPs with their norms, its routers, and Q with K and V.

    `only` chooses some by name, with patterns like those of `convert`'s `skip`.
    """
    patterns = None if only is None else as_patterns("only", only)
    report = fusion.fuse(model, patterns, norms=norms)
    fuse_routers(model, patterns, report)
    return report


_fuse = fuse  # `convert` has an argument of that name


def unfuse(model: nn.Module, only: str | Iterable[str] | None = None) -> None:
    """Gives fused modules their own forward passes back, over the same quantized weights."""
    patterns = None if only is None else as_patterns("only", only)
    fusion.unfuse(model, patterns)
    unfuse_routers(model, patterns)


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

    The stacked experts of a transformers model become `fourge.nn.Experts`; routers stay unquantized.

    `skip` names modules to leave alone, with all that they hold. A pattern matches whole parts of a
    dotted name and may hold wildcards: "mlp.gate" matches "layers.0.mlp.gate" but not "mlp.gate_proj".
    A layer that cannot be replaced safely stays too, and the report says why.

    `fuse` chooses the modules to fuse: all, none, or those that such patterns match. `fuse_norms` adds the
    norm before each, where that is safe.
    """
    if not isinstance(model, nn.Module):
        raise ValueError(f"convert: model is a {type(model).__name__}, but must be a torch.nn.Module")
    if is_dense(model):
        raise ValueError(
            "convert: model is one layer, which cannot replace itself; use fourge.nn.Linear.from_float"
        )
    if is_experts(model):
        raise ValueError(
            "convert: model is a module of experts, which cannot replace itself; convert its block"
        )
    # Refuses a bad format or precision before the model changes.
    block = Linear.from_float(
        torch.zeros(1, 32, device="cpu"), format=format, precision=precision
    ).qweight.block
    patterns = as_patterns("convert: skip", skip)
    to_fuse = None if isinstance(fuse, bool) else as_patterns("convert: fuse", fuse)

    index = ModuleIndex(model)
    report = ConversionReport(format, precision, bytes_before=weight_bytes(model))
    _convert_layers(index, patterns, block, report)
    _convert_experts(index, patterns, block, report)
    _leave_pytorch_fast_paths(model)
    prepare_for_lora(model)
    refuse_framework_saving(model)
    if fuse:
        report.fusion = _fuse(model, to_fuse, norms=fuse_norms)
    report.bytes_after = weight_bytes(model)
    return report
