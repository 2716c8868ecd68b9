"""Quantized tensors: making them, reading them, and joining and cutting them without loss."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from fourge._call import call
from fourge._library import check_scales_op, dequantize_op, linear_scales_op, quantize_op, tile_scales_op
from fourge._parts import adopted_codes, adopted_scales, reciprocal
from fourge._scales import block_of, check_element, result_scale, scale_tensor, shaped_global_scale
from fourge._shapes import EIGHT_BIT, columns_of

Operand = tuple[Tensor | None, Tensor | None, Tensor | None, str | None, int]


@dataclass(eq=False, repr=False)
class QTensor:
    """A quantized matrix or stack: value = element x block scale x global scale.

    Make one with `quantize` or `from_parts`. The constructor checks nothing and costs nothing: it is
    for putting the fields of a QTensor together again. The three tensors are its only storage.
    """

    codes: Tensor
    """uint8 `[..., K/2]`, two elements a byte, the first in the low nibble; or float8 `[..., K]` with any
    strides in the 8-bit formats. Private in w4a8."""
    scales: Tensor
    """uint8, in 128x4 tiles: `[bytes]`, or `[E, bytes]` for a stack. Empty in fp8 and w4a8."""
    global_scale: Tensor
    """fp32: `[]` or `[rows]` for a matrix; `[]`, `[E]` or `[E, N]` for a stack."""
    format: str
    block: int
    """The elements that share a block scale; 0 in fp8, and K in w4a8."""

    @staticmethod
    def from_parts(
        codes: Tensor,
        scales: Tensor | None,
        global_scale: Tensor | float | None = None,
        *,
        format: str = "nvfp4",
        block: int | None = None,
        scale_layout: str = "linear",
        high_nibble_first: bool = False,
        global_divides: bool = False,
        element: str | None = None,
    ) -> QTensor:
        """Checks and adopts a checkpoint's tensors. Three-dimensional codes are a stack.

        8-bit codes, and 4-bit codes that are contiguous and low nibble first, are shared, not copied.
        `element` says what 8-bit codes given as uint8 are; "fp8" takes None for `scales`. On a GPU
        this waits for the device, since the scales are checked on the host.
        """
        block = block_of("from_parts", format, block)
        check_element("from_parts", format, element)
        for name, given in (("codes", codes), ("scales", codes if scales is None else scales)):
            if not isinstance(given, Tensor):
                raise ValueError(f"from_parts: {name} is a {type(given).__name__}, but must be a tensor")
        codes = adopted_codes(codes, format, element, high_nibble_first)
        shape = [*codes.shape[:-1], columns_of(codes, format, block)]
        if block and shape[-1] % block:
            raise ValueError(f"from_parts: codes hold {shape[-1]} columns, but need a multiple of {block}")
        scale = 1.0 if global_scale is None else global_scale
        scale = scale_tensor("from_parts: global_scale", scale, codes.device, may_be_zero=not global_divides)
        for name, part in (("scales", scales), ("global_scale", scale)):
            if part is not None and part.device != codes.device:
                raise ValueError(f"from_parts: {name} is on {part.device}, but codes is on {codes.device}")
        scale = shaped_global_scale("from_parts: global_scale", scale.detach(), shape, codes.dim() == 3)
        scales = adopted_scales(scales, scale_layout, codes, shape, format, block)
        if not codes.is_meta:
            call(check_scales_op, scales.cpu(), scale.cpu(), format, block, shape)
        if global_divides:
            scale = reciprocal(scale)
        return QTensor(codes, scales, scale, format, block)

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.codes.shape[:-1], columns_of(self.codes, self.format, self.block)))

    @property
    def element(self) -> str | None:
        """The type of the codes: "e2m1", "e4m3" or "e5m2". None in w4a8, where it is private."""
        if self.format in EIGHT_BIT:
            return "e5m2" if self.codes.dtype == torch.float8_e5m2 else "e4m3"
        return None if self.format == "w4a8" else "e2m1"

    @property
    def stacked(self) -> bool:
        """Whether this is `[E, N, K]` with each matrix scaled and padded on its own."""
        return self.scales.dim() == 2

    @property
    def device(self) -> torch.device:
        return self.codes.device

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + self.scales.nbytes + self.global_scale.nbytes

    def __repr__(self) -> str:
        return f"QTensor({self.format}, shape={list(self.shape)}, block={self.block}, device={self.device})"

    def linear_scales(self) -> Tensor:
        """A copy of the block scales as uint8 `[..., K/block]`."""
        scales: Tensor = call(linear_scales_op, *as_operand(self))
        return scales

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        values: Tensor = call(dequantize_op, *as_operand(self), dtype)
        return values

    def to(self, device: torch.device | str | int, *, non_blocking: bool = False) -> QTensor:
        """This tensor on `device`. Between a CPU and a GPU, w4a8 is rounded again: their layouts differ."""
        if isinstance(device, torch.dtype):
            raise ValueError(f"to: device is {device}, but must be a device; see QTensor.dequantize")
        device = torch.device(device)
        if self.format == "w4a8" and device.type != self.device.type:
            return quantize(self.dequantize().to(device), "w4a8", stacked=self.stacked)
        codes, scales, global_scale = (
            part.to(device, non_blocking=non_blocking)
            for part in (self.codes, self.scales, self.global_scale)
        )
        return QTensor(codes, scales, global_scale, self.format, self.block)

    def narrow(self, dim: int, start: int, length: int) -> QTensor:
        """A copy of some experts, some rows or whole blocks of K, with the same values."""
        dim, start = _checked_range(self.shape, dim, start, length)
        if dim == self.codes.dim() - 1:
            return _narrow_columns(self, start, length)
        scale = self.global_scale
        if _is_per_row(self):
            scale = _row_scales(self).narrow(dim, start, length)
            scale = scale if self.stacked else scale.flatten()
        elif scale.dim() == 1 and dim == 0:
            scale = scale.narrow(0, start, length)
        codes, scales = (part.narrow(dim, start, length) for part in (self.codes, _block_scales(self)))
        return _assemble(self, _copy(codes), scales, _copy(scale), self.stacked)


def as_operand(x: Tensor | QTensor | None) -> Operand:
    """The arguments that stand for a plain or quantized tensor in an operator's call."""
    if isinstance(x, QTensor):
        return x.codes, x.scales, x.global_scale, x.format, x.block
    return x, None, None, None, 0


def quantize(
    x: Tensor,
    format: str = "nvfp4",
    global_scale: Tensor | float | None = None,
    *,
    per_row: bool = False,
    stacked: bool = False,
    block: int | None = None,
    element: str | None = None,
) -> QTensor:
    """Quantizes `x` along its last dimension to "nvfp4", "mxfp4", "mxfp8", "fp8" or "w4a8".

    All leading dimensions are the rows of one matrix, unless `stacked`. The global scale is computed
    for each matrix, or for each row with `per_row`, unless it is given; the result shares a given one.
    The 8-bit formats hold E4M3, unless `element` is "e5m2".
    """
    if not isinstance(x, Tensor):
        raise ValueError(f"quantize: x is a {type(x).__name__}, but must be a plain tensor")
    if x.dim() == 0 or (stacked and x.dim() != 3):
        rule = "a stack has three dimensions" if stacked else "needs at least one dimension"
        raise ValueError(f"quantize: x is {list(x.shape)}, but {rule}")
    if format != "w4a8":
        block = block_of("quantize", format, block)
    elif block is None and global_scale is None:
        block, per_row = x.shape[-1], True
    else:
        given = "global_scale is given" if block is None else f"block is {block}"
        raise ValueError(f"quantize: {given}, but w4a8 chooses its own")
    check_element("quantize", format, element)
    if global_scale is not None:
        global_scale = scale_tensor("quantize: global_scale", global_scale, x.device, may_be_zero=False)
        global_scale = shaped_global_scale("quantize: global_scale", global_scale, x.shape, stacked)
    if isinstance(x, torch.nn.Parameter):
        x = x.detach()  # A quantized weight is a constant, and must not keep the original alive.
    codes, scales, computed = call(
        quantize_op, x, format, block, global_scale, stacked, per_row, element == "e5m2"
    )
    return QTensor(codes, scales, result_scale(global_scale, computed), format, block)


def cat(tensors: Sequence[QTensor]) -> QTensor:
    """Joins the rows of matrices, or of each matrix of stacks. Every row keeps its global scale."""
    first = _first_of_alike("cat", tensors)
    for index, q in enumerate(tensors):
        if q.codes.dim() < 2 or (q.shape[:-2], q.shape[-1]) != (first.shape[:-2], first.shape[-1]):
            raise ValueError(
                f"cat: tensors[{index}] is {list(q.shape)} and tensors[0] is {list(first.shape)}, "
                "but they must have rows, and differ in nothing else"
            )
    codes = torch.cat([q.codes for q in tensors], dim=-2)
    scales = torch.cat([_block_scales(q) for q in tensors], dim=-2)
    scale = torch.cat([_row_scales(q) for q in tensors], dim=-1)
    return _assemble(first, codes, scales, scale if first.stacked else scale.flatten(), first.stacked)


def stack(tensors: Sequence[QTensor]) -> QTensor:
    """Makes `[E, N, K]` of E matrices, each of which keeps its global scale."""
    first = _first_of_alike("stack", tensors)
    for index, q in enumerate(tensors):
        if q.codes.dim() != 2 or q.shape != first.shape:
            raise ValueError(
                f"stack: tensors[{index}] is {list(q.shape)} and tensors[0] is {list(first.shape)}, "
                "but they must be matrices of one shape"
            )
    per_row = any(_is_per_row(q) for q in tensors)
    scale = torch.stack([_row_scales(q) if per_row else q.global_scale for q in tensors])
    codes, scales = torch.stack([q.codes for q in tensors]), torch.stack([q.scales for q in tensors])
    return QTensor(codes, scales, scale, first.format, first.block)


def _checked_range(shape: torch.Size, dim: int, start: int, length: int) -> tuple[int, int]:
    """`dim` and `start`, counted from the front."""
    if not -len(shape) <= dim < len(shape):
        raise ValueError(f"narrow: dim is {dim}, but the tensor is {list(shape)}")
    first = start + shape[dim] if start < 0 else start
    if first < 0 or length < 0 or first + length > shape[dim]:
        raise ValueError(
            f"narrow: start is {start} and length is {length}, but dim {dim} has size {shape[dim]}"
        )
    return dim % len(shape), first


def _narrow_columns(q: QTensor, start: int, length: int) -> QTensor:
    if q.format == "w4a8":
        raise ValueError("narrow: dim is the last, but the rows of w4a8 cannot be cut")
    if q.block and (start % q.block or length % q.block):
        raise ValueError(
            f"narrow: start is {start} and length is {length}, "
            f"but along K both must be multiples of {q.block}"
        )
    per_byte = 1 if q.format in EIGHT_BIT else 2
    codes = q.codes.narrow(-1, start // per_byte, length // per_byte)
    scales = _block_scales(q)
    if q.block:
        scales = scales.narrow(-1, start // q.block, length // q.block)
    return _assemble(q, _copy(codes), scales, _copy(q.global_scale), q.stacked)


def _first_of_alike(operation: str, tensors: Sequence[QTensor]) -> QTensor:
    if not isinstance(tensors, (list, tuple)):
        raise ValueError(f"{operation}: tensors is a {type(tensors).__name__}, but must be a list or a tuple")
    if not tensors:
        raise ValueError(f"{operation}: tensors is empty, but needs at least one QTensor")
    first: QTensor = tensors[0]
    for index, q in enumerate(tensors):
        if not isinstance(q, QTensor):
            raise ValueError(f"{operation}: tensors[{index}] is a {type(q).__name__}, but must be a QTensor")
        for field in ("format", "element", "block", "stacked", "device"):
            if getattr(q, field) != getattr(first, field):
                raise ValueError(
                    f"{operation}: tensors[{index}].{field} is {getattr(q, field)}, "
                    f"but tensors[0].{field} is {getattr(first, field)}"
                )
    return first


def _is_per_row(q: QTensor) -> bool:
    return q.global_scale.dim() == q.scales.dim()


def _row_scales(q: QTensor) -> Tensor:
    """Each row's global scale, in the shape of the leading dimensions."""
    rows = q.codes.shape[:-1]
    return q.global_scale.view(rows) if _is_per_row(q) else q.global_scale[..., None].expand(rows)


def _block_scales(q: QTensor) -> Tensor:
    """Linear scales; fp8 has none, and w4a8 keeps its own among the codes."""
    return q.scales.new_empty((*q.codes.shape[:-1], 0)) if q.format in ("fp8", "w4a8") else q.linear_scales()


def _assemble(like: QTensor, codes: Tensor, linear_scales: Tensor, scale: Tensor, stacked: bool) -> QTensor:
    return QTensor(codes, call(tile_scales_op, linear_scales, stacked), scale, like.format, like.block)


def _copy(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


_TENSOR_FIELDS = ("codes", "scales", "global_scale")

pytree.register_pytree_node(
    QTensor,
    lambda q: ([q.codes, q.scales, q.global_scale], [q.format, q.block]),
    lambda tensors, context: QTensor(*tensors, *context),
    serialized_type_name="fourge.QTensor",
    flatten_with_keys_fn=lambda q: (
        [(pytree.GetAttrKey(name), getattr(q, name)) for name in _TENSOR_FIELDS],
        [q.format, q.block],
    ),
)
torch.serialization.add_safe_globals([QTensor])
