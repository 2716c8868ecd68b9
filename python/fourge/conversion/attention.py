"""Joins an attention module's Q, K and V projections into one product.

The module's own code still calls all three. For the length of its call, the first computes the joined
product, and each of the others takes its columns if it is given the very same tensor.
"""

import ast
import functools
import inspect
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn

from fourge.conversion.fused_classes import own_class, subclass
from fourge.conversion.fused_mlp import all_modules_are_watched, is_watched
from fourge.nn import Linear
from fourge.nn.joined import JoinedPart, JoinedRows, can_join

Names = tuple[str, str, str]

# The projections, and the child that holds them once they are joined.
_PROJECTIONS: dict[Names, str] = {
    ("q_proj", "k_proj", "v_proj"): "joined_qkv",
    ("to_q", "to_k", "to_v"): "joined_qkv",
    ("query", "key", "value"): "joined_qkv",
    ("wq", "wk", "wv"): "joined_qkv",
    ("add_q_proj", "add_k_proj", "add_v_proj"): "joined_added_qkv",
}


@dataclass(eq=False)
class _Group:
    child: str
    whole: JoinedRows
    parts: list[Linear]
    takes_slices: type | None
    """The module's processor, if it is one of diffusers', which get slices from its own fusion too."""

    def can_share(self) -> bool:
        """A hook could change the input in place, and settings change after conversion."""
        first = self.parts[0]
        for part in self.parts:
            if is_watched(part) or not first.can_share_product(part):
                return False
        return not all_modules_are_watched()


@functools.cache
def _attention_class(base: type[nn.Module]) -> type[nn.Module]:
    @functools.wraps(base.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        groups: list[_Group] = self._joined_projections
        processor = self.__dict__.get("processor")
        for group in groups:
            if group.can_share():
                group.whole.share(contiguous=type(processor) is not group.takes_slices)
        try:
            return base.forward(self, *args, **kwargs)
        finally:
            for group in groups:
                group.whole.stop_sharing()

    return subclass(_attention_class, base, forward=forward, _joined_projections=())


def _changed_lines(tree: ast.AST, variable: str) -> Iterator[int]:
    for node in ast.walk(tree):
        match node:
            case ast.Name(name, ast.Store()) | ast.Subscript(ast.Name(name), _, ast.Store()):
                if name == variable:
                    yield node.lineno
            case ast.Attribute(ast.Name(name), method) if name == variable and method.endswith("_"):
                yield node.lineno


@functools.cache
def _source_gives_one_input(kind: type[nn.Module], names: Names) -> bool | None:
    """Whether the class passes all three one unchanged variable. None if it leaves the calls to others."""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(kind.forward)))
    except (OSError, TypeError, SyntaxError):
        return None
    calls = [
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr in names
    ]
    if not calls:
        return None
    inputs = {", ".join(map(ast.unparse, [*call.args, *call.keywords])) for call in calls}
    if len(inputs) != 1 or not (variable := inputs.pop()).isidentifier():
        return False
    first, last = min(call.lineno for call in calls), max(call.lineno for call in calls)
    return not any(first <= line <= last for line in _changed_lines(tree, variable))


def _attends_to_itself(module: nn.Module, names: Names) -> bool:
    """In cross-attention the joined product would be right, but two thirds of it wasted."""
    by_source = _source_gives_one_input(own_class(module), names)
    # diffusers' attention leaves the calls to a processor, and has this attribute instead.
    return not getattr(module, "is_cross_attention", False) if by_source is None else by_source


def join_projections(module: nn.Module) -> bool:
    """Returns whether the module now holds joined projections."""
    if "_joined_projections" in vars(module):
        return True
    if own_class(module) is not type(module) or "forward" in vars(module):
        return False
    processor = type(vars(module).get("processor"))
    takes_slices = processor if processor.__module__.startswith("diffusers.") else None
    groups = []
    for names, child in _PROJECTIONS.items():
        found = [module._modules.get(name) for name in names]
        parts = [part for part in found if type(part) is Linear and not is_watched(part)]
        if len(parts) < len(names) or hasattr(module, child) or not can_join(parts):
            continue
        if all(map(parts[0].can_share_product, parts)) and _attends_to_itself(module, names):
            groups.append(_Group(child, JoinedRows(parts), parts, takes_slices))
            module.add_module(child, groups[-1].whole)
    if groups:
        vars(module)["_joined_projections"] = groups
        module.__class__ = _attention_class(own_class(module))
    return bool(groups)


def separate_projections(module: nn.Module) -> None:
    groups: list[_Group] = vars(module).pop("_joined_projections", [])
    for group in groups:
        for part in group.parts:
            JoinedPart.separate(part)  # type: ignore[arg-type]
        delattr(module, group.child)
    # A patch, such as offloading, may still call the subclass's forward pass.
    if groups and "forward" not in vars(module):
        module.__class__ = own_class(module)
