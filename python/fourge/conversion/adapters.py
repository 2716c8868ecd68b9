"""What the loaders of LoRA adapters need of a converted model, beyond its layers' being `nn.Linear`s."""

from collections import OrderedDict
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from torch import Tensor, nn

from fourge.nn import Experts, Linear


class _StateWithWeights(OrderedDict[str, Tensor]):
    """diffusers looks up a layer's `weight` in the state, for its shape. Copies are of the usual type."""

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


def _refuse_adapter(experts: nn.Module, state: Mapping[str, Tensor], prefix: str, *_: Any) -> None:
    """PEFT finds nothing to wrap in quantized experts, and would go on without their share of the adapter."""
    for key in state:
        if key.startswith(prefix) and "lora_" in key.removeprefix(prefix):
            raise ValueError(f"the adapter has {key!r}, but quantized experts take no LoRA")


def prepare_for_lora(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, Experts) and not module._load_state_dict_pre_hooks:
            module.register_load_state_dict_pre_hook(_refuse_adapter)  # type: ignore[no-untyped-call]
    if hasattr(model, "load_lora_adapter") and _with_weights not in model._state_dict_hooks.values():
        model._register_state_dict_hook(_with_weights)  # the public hook may not return a new state
