"""Lets code written for `nn.Linear` read the `weight` of a quantized layer."""

from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from fourge.qtensor import QTensor

_ALIASES = (torch.ops.aten.detach.default, torch.ops.aten.alias.default)
_READ_ONLY = (
    "the weight of a quantized layer is read-only. An adapter such as LoRA cannot be merged into it, and "
    "works unmerged. For other changes make a new layer, or write to its qweight"
)


class WeightView(torch.Tensor):
    """A read-only float tensor without storage, which is dequantized for each operation that reads it.

    Most models only ask a weight for its type, device or shape, and that costs no memory.
    """

    quantized: QTensor

    def __new__(cls, quantized: QTensor, dtype: torch.dtype) -> "WeightView":
        view: WeightView = cls._make_wrapper_subclass(
            cls, quantized.shape, dtype=dtype, device=quantized.codes.device
        )
        view.quantized = quantized
        return view

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operation: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if operation in _ALIASES:  # so that a write through `weight.detach()` is refused too
            return cls(args[0].quantized, args[0].dtype)
        schema = operation._schema.arguments
        given = dict(zip((argument.name for argument in schema), args, strict=False)) | (kwargs or {})
        written = [given.get(argument.name) for argument in schema if argument.is_write]
        if any(isinstance(leaf, cls) for leaf in tree_leaves(written)):
            raise RuntimeError(_READ_ONLY)
        args, kwargs = tree_map_only(cls, cls._expanded, (args, kwargs or {}))
        return operation(*args, **kwargs)

    def _expanded(self) -> torch.Tensor:
        return self.quantized.dequantize(self.dtype)

    @property
    def data(self) -> torch.Tensor:
        return self

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        raise RuntimeError(_READ_ONLY)

    def __setitem__(self, index: Any, value: Any) -> None:
        raise RuntimeError(_READ_ONLY)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"WeightView({self._expanded()!r})"
