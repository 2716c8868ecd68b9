"""Switches the fused form of a converted model's MLPs and attention projections on and off."""

import re
from collections.abc import Iterable

from torch import nn

from fourge.conversion.attention import join_projections, separate_projections
from fourge.conversion.block_forward import fused_forward
from fourge.conversion.eligibility import is_dense
from fourge.conversion.fused_classes import block_class, mlp_class, own_class
from fourge.conversion.fused_mlp import FusedMlp, FusedNorm, all_modules_are_watched, children_of, is_watched
from fourge.conversion.module_index import ModuleIndex, as_patterns
from fourge.conversion.patterns import MlpPattern, match_mlp, match_norm
from fourge.conversion.report import FusionReport
from fourge.conversion.side_layer import fuse_side_layer, unfuse_side_layer
from fourge.nn import MLP, GatedMLP, Linear
from fourge.nn.joined import JoinedPart, JoinedRows, can_join

JOINED = "joined_gate_up"

# Names decide only which of the modules that stay unfused are worth a line in the report.
_MLP_NAME = re.compile(r"(^|[._])(mlp|ff|ffn|feed_forward)(_context)?$")


def _fused_form(module: nn.Module) -> FusedMlp | None:
    return vars(module).get("_fused_mlp")


def _reason_before_tracing(mlp: nn.Module) -> str | None:
    parts = list(mlp.modules())
    if any(map(is_dense, parts)):
        return "one of its layers is not quantized"
    if all_modules_are_watched() or any(map(is_watched, parts)):
        return "it has hooks or a patched forward pass"
    return None


def _reason_in_layers(layers: list[Linear]) -> str | None:
    if any(type(layer) is not Linear or layer.activation for layer in layers):
        return "a layer has a forward pass or an activation of its own"
    if len(layers) == 2:
        return None
    gate, up = layers[:2]
    if gate.out_features != up.out_features or not can_join([gate, up]):
        return "its gate and up projection differ in shape, format, device or bias"
    if gate._smooth_print != up._smooth_print:
        return "its gate and up projection smooth their input differently"
    return None


def _fuse_mlp(mlp: nn.Module, pattern: MlpPattern, layers: list[Linear]) -> None:
    *first, down = layers
    up: Linear | JoinedRows = first[0]
    if len(first) == 2:
        up = JoinedRows(first)
        mlp.add_module(JOINED, up)
    vars(mlp)["_fused_mlp"] = FusedMlp(first, up, down, pattern.activation, children_of(mlp))
    mlp.__class__ = mlp_class(own_class(mlp))


def _try_to_fuse(mlp: nn.Module) -> str | None:
    """Returns the reason if the module stays as it is."""
    if reason := _reason_before_tracing(mlp):
        return reason
    pattern = match_mlp(mlp)
    if pattern is None:
        return "its forward pass is not one that Fourge fuses"
    layers: list[Linear] = [mlp.get_submodule(name) for name in (*pattern.first, pattern.down)]  # type: ignore[misc]
    if reason := _reason_in_layers(layers):
        return reason
    _fuse_mlp(mlp, pattern, layers)
    return None


def _unfuse_norms(block: nn.Module) -> None:
    vars(block).pop("_fused_norms", None)
    # A patch, such as offloading, may still call the rewritten forward pass, which needs the subclass.
    if hasattr(block, "_norm_then_mlp") and "forward" not in vars(block):
        block.__class__ = own_class(block)


def _fuse_norms(block: nn.Module, wanted: set[str]) -> dict[str, str]:
    """Fuses the norms before the `wanted` children, and no others. Returns each one's norm."""
    _unfuse_norms(block)
    mlps = {
        name: form
        for name, child in block.named_children()
        if name in wanted and (form := _fused_form(child))
    }
    found = fused_forward(type(block).forward, frozenset(mlps)) if mlps else None
    if found is None or "forward" in vars(block):
        return {}
    norms, names = {}, {}
    for site in found[1]:
        norm = block._modules.get(site.norm)
        if norm is None or any(map(is_watched, norm.modules())):
            continue
        if formula := match_norm(norm, mlps[site.mlp].first[0].in_features):
            norms[site.mlp], names[site.mlp] = FusedNorm(norm, formula), site.norm
    if norms:
        vars(block)["_fused_norms"] = norms
        block.__class__ = block_class(own_class(block), frozenset(mlps))
    return names


def _chosen(model: nn.Module, only: str | Iterable[str] | None) -> list[tuple[str, nn.Module]]:
    """Children before their parents."""
    if not isinstance(model, nn.Module):
        raise ValueError(f"model is a {type(model).__name__}, but must be a torch.nn.Module")
    index, patterns = ModuleIndex(model), as_patterns("only", only)
    named = reversed(list(model.named_modules()))
    return [(name, module) for name, module in named if only is None or index.first_match(name, patterns)]


def fuse(model: nn.Module, only: str | Iterable[str] | None = None, *, norms: bool = True) -> FusionReport:
    """Fuses the MLPs of a converted model in place, each with the norm before it where that is safe.

    It also joins the Q, K and V projections of self-attention.
    `only` chooses some by name, with patterns like those of `convert`'s `skip`.
    """
    report = FusionReport()
    for name, module in _chosen(model, only):
        parts = list(module.modules())
        if _fused_form(module):
            report.fused[name] = None
        elif any(_fused_form(part) or isinstance(part, MLP | GatedMLP) for part in parts):
            continue
        elif any(isinstance(part, Linear) for part in parts[1:]):
            reason = _try_to_fuse(module)
            if reason is None:
                report.fused[name] = None
            elif _MLP_NAME.search(name):
                report.unfused[name] = reason
    report.fused, report.unfused = (
        dict(reversed(report.fused.items())),
        dict(reversed(report.unfused.items())),
    )

    for prefix in dict.fromkeys(name[: name.rfind(".") + 1] for name in report.fused if name):
        block = model.get_submodule(prefix.rstrip("."))
        children = {child for child in block._modules if prefix + child in report.fused}
        kept = {mlp for mlp in vars(block).get("_fused_norms", ()) if mlp not in children}
        for mlp, norm in _fuse_norms(block, kept | children if norms else kept).items():
            if mlp in children:
                report.fused[prefix + mlp] = prefix + norm
    for name, module in reversed(_chosen(model, only)):
        if join_projections(module):
            report.joined.append(name)
        elif layer := fuse_side_layer(module):
            report.fused[f"{name}.{layer}".lstrip(".")] = None
    return report


def unfuse(model: nn.Module, only: str | Iterable[str] | None = None) -> None:
    """Gives MLPs, norms and attention their own forward passes back, over the same quantized weights."""
    for _, mlp in _chosen(model, only):
        separate_projections(mlp)
        unfuse_side_layer(mlp)
        if form := _fused_form(mlp):
            if len(form.first) == 2:
                for layer in form.first:
                    JoinedPart.separate(layer)  # type: ignore[arg-type]
                delattr(mlp, JOINED)
            del vars(mlp)["_fused_mlp"]
            mlp.__class__ = own_class(mlp)
    for block in model.modules():
        if norms := vars(block).get("_fused_norms"):
            _fuse_norms(block, set(norms))
