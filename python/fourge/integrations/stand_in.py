"""Stands for a quantized weight while a framework renames, splits and joins a checkpoint's tensors.

So the frameworks' own conversions serve quantized files too, and nothing is read until each weight's layer
and device are known.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves

from fourge.checkpoints import Entry

_aten = torch.ops.aten
_COPIES = (_aten.detach, _aten.alias, _aten.clone, _aten._to_copy)


class Span(NamedTuple):
    """Some rows of a quantized matrix."""

    entry: Entry
    start: int
    rows: int


class StandIn(torch.Tensor):
    """A tensor without values. It may be cut and joined by rows, and refuses whatever needs its values."""

    label: str
    spans: tuple[Span, ...]
    """Empty for the tensors of experts, which are read as a whole layer."""

    def __new__(
        cls, label: str, shape: Sequence[int], dtype: torch.dtype, spans: Sequence[Span] = ()
    ) -> "StandIn":
        tensor: StandIn = cls._make_wrapper_subclass(
            cls, tuple(shape), dtype=dtype, device=torch.device("cpu")
        )
        tensor.label, tensor.spans = label, tuple(spans)
        return tensor

    @staticmethod
    def of(entry: Entry, dtype: torch.dtype, transposed: bool = False) -> "StandIn":
        if entry.kind != "matrix":
            raise entry.data.error("is a quantized stack, but not one of experts that Fourge can run")
        shape = entry.shape[::-1] if transposed else entry.shape
        return StandIn(entry.name, shape, dtype, [Span(entry, 0, entry.shape[0])])

    def rows(self, start: int, count: int) -> "StandIn":
        spans, position = [], 0
        for span in self.spans:
            first, end = max(start, position), min(start + count, position + span.rows)
            if first < end:
                spans.append(Span(span.entry, span.start + first - position, end - first))
            position += span.rows
        return StandIn(self.label, (count, self.shape[1]), self.dtype, spans)

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operation: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kind = operation.overloadpacket
        one = next(leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, cls))
        if kind in _COPIES:
            return cls(one.label, one.shape, (kwargs or {}).get("dtype") or one.dtype, one.spans)
        if kind is _aten.equal:  # asked of weights that may be tied; two in a file stay two
            return args[0] is args[1]
        result = _by_rows(operation, args, kwargs or {}, one) if one.spans else None
        if result is None:
            raise ValueError(
                f"tensor {one.label!r} is quantized, but the model loads it through {kind.__name__}, "
                "which needs its values"
            )
        return result

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"StandIn({self.label!r}, {list(self.shape)})"


def _by_rows(operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any], one: StandIn) -> Any:
    """None unless the operation only cuts or joins whole rows."""
    if operation.overloadpacket is _aten.cat:
        parts, dim = args[0], args[1] if len(args) > 1 else 0
        if dim % 2 or not all(isinstance(part, StandIn) and part.shape[1] == one.shape[1] for part in parts):
            return None
        spans = [span for part in parts for span in part.spans]
        return StandIn(one.label, (sum(span.rows for span in spans), one.shape[1]), one.dtype, spans)
    if operation.overloadpacket not in (_aten.split, _aten.split_with_sizes, _aten.slice):
        return None
    width = one.shape[1]
    found = operation(torch.empty(one.shape, device="meta"), *args[1:], **kwargs)
    views = tree_leaves(found)
    if any(view.shape[1] != width or not view.is_contiguous() for view in views):
        return None
    pieces = [one.rows(view.storage_offset() // width, view.shape[0]) for view in views]
    return pieces[0] if isinstance(found, torch.Tensor) else pieces
