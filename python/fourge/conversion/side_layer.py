"""Fuses the MLP that runs beside attention, as in FLUX.1's single blocks.

    h = self.act(self.proj(x))
    ...
    y = torch.cat([attended, h], dim=2)

becomes one product, which applies the activation and writes straight into its columns of y.
"""

import ast
import functools
from typing import Any

import torch
from torch import Tensor, nn

from fourge.conversion.block_forward import rewritten
from fourge.conversion.fused_classes import own_class, subclass
from fourge.conversion.fused_mlp import all_modules_are_watched, is_watched
from fourge.conversion.norm_sites import child_call, has_indirect_reads, mentions
from fourge.conversion.patterns import match_activation
from fourge.functional import linear
from fourge.nn import Linear
from fourge.qtensor import QTensor, as_operand


def _in_words(tensor: Tensor) -> bool:
    spans = (tensor.storage_offset(), tensor.shape[-1], *tensor.stride()[:-1])
    return tensor.stride(-1) == 1 and all(span * tensor.itemsize % 8 == 0 for span in spans)


def _room(head: Tensor, x: Tensor, codes: Tensor, *_: Any) -> Tensor:
    return head.new_empty((*head.shape[:-1], head.shape[-1] + codes.shape[0]))


def _append_product(
    head: Tensor, x: Tensor, codes: Tensor, scales: Tensor, global_scale: Tensor, format: str, block: int,
    bias: Tensor | None, activation: str, precision: str,
) -> Tensor:  # fmt: skip
    result = _room(head, x, codes)
    left, right = result.flatten(0, -2).split_with_sizes([head.shape[-1], codes.shape[0]], dim=1)
    head = head.flatten(0, -2)
    if _in_words(left) and _in_words(head):  # PyTorch copies to a slice element by element
        left, head = left.view(torch.int64), head.view(torch.int64)
    left.copy_(head)
    weight = QTensor(codes, scales, global_scale, format, block)
    linear(x.flatten(0, -2), weight, bias, activation=activation, precision=precision, out=right)
    return result


# A compiler would turn the writes to slices into copies of the whole.
_append_op = torch.library.custom_op("fourge::append_product", _append_product, mutates_args=())
_append_op.register_fake(_room)


def _cat_activated(block: Any, layer_name: str, act_name: str, head: Tensor, x: Tensor, dim: int) -> Tensor:
    layer, act = getattr(block, layer_name), getattr(block, act_name)
    known: Any = getattr(block, "_fused_side_layer", (None, None))
    if (
        type(layer) is Linear
        and act is known[0]
        and layer.activation is None
        and layer.takes_quantized_input()
        and not (layer.fp8_input or is_watched(layer) or is_watched(act) or all_modules_are_watched())
        and (head.shape[:-1], head.dtype, dim % x.dim()) == (x.shape[:-1], x.dtype, x.dim() - 1)
        and x.dim() > 1
        and not torch._C._is_any_autocast_enabled()
        and not (torch.is_grad_enabled() and (x.requires_grad or head.requires_grad))
    ):
        append: Any = _append_op if torch.compiler.is_compiling() else _append_product
        bias = None if layer.bias is None else layer.bias.detach()
        result: Tensor = append(head, x, *as_operand(layer.qweight), bias, known[1], layer.precision)
        return result
    return torch.cat([head, act(layer(x))], dim)


def _activated_layer(statement: ast.stmt) -> tuple[str, str, str, str] | None:
    """The result's name, the layer's, the activation's and the input's."""
    match statement:
        case ast.Assign([ast.Name(result)], value) if (act := child_call(value)) and (
            layer := child_call(act[1])
        ):
            return (result, layer[0], act[0], layer[1].id) if isinstance(layer[1], ast.Name) else None
    return None


def _rewrite(function: ast.FunctionDef) -> list[tuple[str, str]]:
    """Changes the first such site in place, and returns its layer and activation."""
    body = [] if has_indirect_reads(function) else function.body
    for start, statement in enumerate(body):
        if (found := _activated_layer(statement)) is None or len(mentions(function, found[0])) != 2:
            continue
        result, layer, act, x = found
        for later in body[start + 1 :]:
            match later:
                case ast.Assign(
                    value=ast.Call(
                        ast.Attribute(ast.Name("torch"), "cat"),
                        [ast.List([ast.Name() as head, ast.Name(name)])],
                        [ast.keyword("dim", dim)],
                    )
                ) if name == result:
                    method = ast.Attribute(ast.Name("self", ast.Load()), "_cat_activated", ast.Load())
                    names = [ast.Constant(layer), ast.Constant(act)]
                    later.value = ast.Call(method, [*names, head, ast.Name(x, ast.Load()), dim], [])
                    body[start] = ast.copy_location(ast.Pass(), statement)
                    return [(layer, act)]
            if any(isinstance(mention.ctx, ast.Store) for mention in mentions(later, x)):
                break
    return []


@functools.cache
def _rewritten(forward: Any) -> Any:
    # The product moves past the attention, which must leave its input alone. diffusers' does.
    return rewritten(forward, _rewrite) if forward.__module__.startswith("diffusers.") else None


@functools.cache
def _block_class(base: type[nn.Module]) -> type[nn.Module]:
    if (found := _rewritten(base.forward)) is None:  # a pickle may meet another version of the model's source
        return base
    return subclass(_block_class, base, forward=found[0], _cat_activated=_cat_activated)


def fuse_side_layer(block: nn.Module) -> str | None:
    """Returns the name of the layer, if there is one to fuse."""
    base: Any = own_class(block)
    is_free = "_fused_side_layer" in vars(block) or (base is type(block) and "forward" not in vars(block))
    has_layer = any(type(child) is Linear for child in block.children())
    if not (is_free and has_layer) or (found := _rewritten(base.forward)) is None:
        return None
    layer, act = (block._modules.get(name) for name in found[1][0])
    if type(layer) is not Linear or act is None or is_watched(act) or not (name := match_activation(act)):
        return None
    vars(block)["_fused_side_layer"] = act, name
    block.__class__ = _block_class(base)
    return str(found[1][0][0])


def unfuse_side_layer(block: nn.Module) -> None:
    # A patch, such as offloading, may still call the rewritten forward pass, which needs the subclass.
    if vars(block).pop("_fused_side_layer", None) and "forward" not in vars(block):
        block.__class__ = own_class(block)
