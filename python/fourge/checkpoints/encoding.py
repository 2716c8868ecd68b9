"""Quantized weights as compressed-tensors stores them, and the configuration that describes them."""

from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fourge.checkpoints.entry import Weight
from fourge.qtensor import QTensor

_FILE_FORMATS = {
    "nvfp4": "nvfp4-pack-quantized",
    "mxfp4": "mxfp4-pack-quantized",
    "mxfp8": "mxfp8-quantized",
    "fp8": "float-quantized",
}


class Scheme(NamedTuple):
    format: str
    per_row: bool
    quantizes_input: bool

    def _arguments(self, dynamic: bool | str, fp8_strategy: str) -> dict[str, Any]:
        common = {"num_bits": 4 if self.format.endswith("4") else 8, "type": "float", "symmetric": True}
        if self.format == "fp8":
            return common | {"strategy": fp8_strategy, "dynamic": dynamic}
        strategy, size, scales = (
            ("tensor_group", 16, torch.float8_e4m3fn)
            if self.format == "nvfp4"
            else ("group", 32, torch.uint8)
        )
        return common | {
            "strategy": strategy,
            "group_size": size,
            "scale_dtype": str(scales),
            "dynamic": dynamic,
        }

    def group(self, targets: list[str]) -> dict[str, Any]:
        inputs = self._arguments("local" if self.format == "nvfp4" else True, "token")
        return {
            "targets": targets,
            "format": _FILE_FORMATS[self.format],
            "weights": self._arguments(False, "channel" if self.per_row else "tensor"),
            "input_activations": inputs if self.quantizes_input else None,
        }


class Encoded(NamedTuple):
    tensors: dict[str, Tensor]
    """By their last names."""
    scheme: Scheme
    last_bit: int = 0
    """See `Entry.last_bit`."""


def encode(module: str, weight: Weight, eight_bit_input: bool) -> Encoded:
    """One matrix. What the format cannot hold exactly is refused."""
    q, input_scale, smooth = weight
    assert isinstance(q, QTensor)

    def refuse(problem: str) -> ValueError:
        return ValueError(f"cannot save {module!r}: compressed-tensors has no place for {problem}")

    if smooth is not None:
        raise refuse("AWQ's smoothing")
    if q.format not in _FILE_FORMATS or q.element == "e5m2" or (q.format, q.block) == ("mxfp4", 16):
        raise refuse(f"{q.format} with {q.element} elements in blocks of {q.block}")
    scales = q.global_scale.cpu().flatten()
    per_row = not torch.equal(scales, scales[:1].expand_as(scales))
    if q.format == "fp8":
        scales = scales[:, None] if per_row else scales[:1]
        return Encoded(
            {"weight": q.codes, "weight_scale": scales.clone()}, Scheme("fp8", per_row, eight_bit_input)
        )
    if per_row:
        raise refuse(f"a global scale for each row of {q.format}")
    if q.format != "nvfp4":
        if scales[0] != 1:
            raise refuse(f"a global scale in {q.format}")
        is_fp8 = q.format == "mxfp8"
        tensors = {"weight" if is_fp8 else "weight_packed": q.codes, "weight_scale": q.linear_scales()}
        return Encoded(tensors, Scheme(q.format, False, is_fp8 and eight_bit_input))
    block_scales, scale = q.linear_scales(), scales[:1]
    if scale == 0:  # which has no reciprocal
        block_scales, scale = block_scales.zero_(), scale + 1
    divisor = scale.reciprocal()
    last_bit = int(scale.view(torch.int32) - divisor.reciprocal().view(torch.int32))
    if not divisor.isfinite() or abs(last_bit) > 1:
        raise refuse(f"the global scale {float(scale)}")
    tensors = {"weight_packed": q.codes, "weight_scale": block_scales.view(torch.float8_e4m3fn)}
    tensors["weight_global_scale"] = divisor
    if input_scale is not None and input_scale > 0:
        tensors["input_global_scale"] = input_scale.reciprocal().reshape(1)
    return Encoded(tensors, Scheme("nvfp4", False, "input_global_scale" in tensors), last_bit)


def recipe(schemes: dict[str, Scheme], embeddings: set[str], plain: list[str]) -> dict[str, Any]:
    """The commonest scheme is that of the class Linear, and the others name their layers."""
    modules: defaultdict[Scheme, list[str]] = defaultdict(list)
    for module, scheme in schemes.items():
        modules[scheme].append(module)
    commonest = max(modules, key=lambda scheme: len(modules[scheme]))
    modules[commonest] = ["Linear", *sorted(embeddings.intersection(modules[commonest]))]
    formats = {_FILE_FORMATS[scheme.format] for scheme in modules}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": {
            f"group_{n}": scheme.group(names) for n, (scheme, names) in enumerate(modules.items())
        },
        "ignore": sorted(set(plain) - schemes.keys()),
    }
