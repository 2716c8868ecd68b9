"""What the loaders of LoRA adapters need of a converted model, beyond its layers' being `nn.Linear`s."""

import weakref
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


def _no_lora(key: str) -> ValueError:
    return ValueError(
        f"the adapter has {key!r}, but quantized experts take no LoRA; "
        "merge it into the plain model, and quantize that"
    )


def _refuse_adapter(experts: nn.Module, state: Mapping[str, Tensor], prefix: str, *_: Any) -> None:
    """PEFT finds nothing to wrap in quantized experts, and would go on without their share of the adapter."""
    for key in state:
        if key.startswith(prefix) and "lora_" in key.removeprefix(prefix):
            raise _no_lora(key)


class _LoadWholeAdapter:
    """transformers' `load_adapter` passes no hook, and only lists what it leaves out."""

    def __init__(self, model: nn.Module) -> None:
        self._model = weakref.ref(model)  # a cycle would keep the weights after `del model`

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._model(),)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        model: Any = self._model()
        before = set(getattr(model, "peft_config", ()))
        active = model.active_adapters() if before else []
        found = type(model).load_adapter(model, *arguments, **options)
        names = {name.rpartition(".")[2] for name, part in model.named_modules() if isinstance(part, Experts)}
        if lost := [key for key in found.unexpected_keys if names.intersection(key.split("."))]:
            model.delete_adapter(list(model.peft_config.keys() - before))
            if active:
                model.set_adapter(active)
            raise _no_lora(min(lost))
        return found


def prepare_for_lora(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, Experts) and not module._load_state_dict_pre_hooks:
            module.register_load_state_dict_pre_hook(_refuse_adapter)  # type: ignore[no-untyped-call]
    has_experts = any(isinstance(module, Experts) for module in model.modules())
    if has_experts and hasattr(type(model), "_hf_peft_config_loaded"):
        vars(model)["load_adapter"] = _LoadWholeAdapter(model)
    if hasattr(model, "load_lora_adapter") and _with_weights not in model._state_dict_hooks.values():
        model._register_state_dict_hook(_with_weights)  # the public hook may not return a new state
