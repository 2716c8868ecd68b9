"""Opens the pickles and states that earlier releases wrote."""

import re
from collections.abc import Mapping
from dataclasses import MISSING, fields
from typing import Any

from torch import Tensor, nn

from fourge.conversion import convert, quantized_twin
from fourge.conversion.eligibility import is_dense
from fourge.conversion.module_index import ModuleIndex
from fourge.nn.joined import JoinedPart, JoinedRows

__all__ = ["convert_like"]

_SCALES_KEY = re.compile(r"(?P<layer>.+)\.scales_(?P<format>[a-z0-9]+)_\d+")


def convert_like(
    model: nn.Module, state: Mapping[str, Tensor], *, precision: str = "w4a8", **fusion: Any
) -> None:
    """Converts an unquantized model in place, so that it can load a state whose experts are unquantized.

    Exactly the linear layers that `state` holds quantized are converted, routers too, each to its format
    there. `precision`, `fuse` and `fuse_norms` are `convert`'s; a state records none of them.
    """
    formats = {found["layer"]: found["format"] for key in state if (found := _SCALES_KEY.fullmatch(key))}
    index = ModuleIndex(model)
    for name in index.first_names(is_dense):
        # safetensors keeps a shared layer under only one of its names.
        if format := next((formats[alias] for alias in index.aliases(name) if alias in formats), None):
            index.replace(name, quantized_twin(model.get_submodule(name), format, precision, None))
    convert(model, precision=precision, skip="*", **fusion)


def upgrade_linear(state: dict[str, Any]) -> None:
    """For the attributes of a layer that was pickled before layers had calibration."""
    state.update(fp8_input=False, _smooth_print=None, _input_scale_print=None)
    state["_buffers"].update(smooth=None, input_scale=None)


def add_new_fields(report: Any) -> None:
    for field in fields(report):
        if field.name not in vars(report) and field.default_factory is not MISSING:
            setattr(report, field.name, field.default_factory())


class JoinedLinear(nn.Module):
    """What pickles call the storage of a gate and an up projection. It becomes a `JoinedRows`."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        rows = state.pop("out_features") // 2
        for name in ("in_features", "precision", "activation"):
            del state[name]
        self.__class__ = JoinedRows  # type: ignore[assignment]
        self.__setstate__(state | {"sizes": (rows, rows), "_shared": {}})


class JoinedHalf(nn.Module):
    """What pickles call a gate or an up projection. It becomes a `JoinedPart`."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__class__ = JoinedPart  # type: ignore[assignment]
        self.__setstate__(state | {"_start": state["_index"] * state["out_features"]})
