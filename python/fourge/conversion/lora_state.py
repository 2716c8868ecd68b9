"""Lets diffusers' LoRA loaders look up a quantized layer's `weight` in a state, where they read its shape."""

from collections import OrderedDict
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from torch import Tensor, nn

from fourge.nn import Linear


class _StateWithWeights(OrderedDict[str, Tensor]):
    """Holds the usual keys, and copies and saves as the usual type."""

    layers: Mapping[str, Linear] = MappingProxyType({})

    def __missing__(self, key: str) -> Tensor:
        return self.layers[key].weight

    def __reduce__(self) -> tuple[Any, ...]:
        return OrderedDict, (), {"_metadata": getattr(self, "_metadata", None)}, None, iter(self.items())


def _with_weights(model: nn.Module, state: Any, prefix: str, _metadata: Any) -> Any:
    if prefix:  # the state is a parent's
        return state
    result = _StateWithWeights(state)
    vars(result).update(getattr(state, "__dict__", {}))
    result.layers = {
        f"{name.removesuffix('.base_layer')}.weight": layer
        for name, layer in model.named_modules()
        if isinstance(layer, Linear)
    }
    return result


def prepare_for_lora(model: nn.Module) -> None:
    if hasattr(model, "load_lora_adapter") and _with_weights not in model._state_dict_hooks.values():
        model._register_state_dict_hook(_with_weights)  # the public hook may not return a new state
