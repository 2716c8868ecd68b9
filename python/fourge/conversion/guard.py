"""Keeps a framework from saving quantized layers under names that nothing loads."""

from typing import Any, NoReturn

from torch import nn

from fourge.nn.quantized import QuantizedModule


def _refuse(*arguments: Any, **options: Any) -> NoReturn:
    raise ValueError("this model has Fourge's layers; save it with fourge.save_pretrained(model, folder)")


def refuse_framework_saving(model: nn.Module) -> None:
    """Also in the models inside it. A plain function keeps no reference to them, and survives pickling."""
    for part in model.modules():
        # PEFT's wrapper saves only its adapters.
        saves_weights = hasattr(type(part), "save_pretrained") and not hasattr(type(part), "peft_config")
        if saves_weights and any(isinstance(layer, QuantizedModule) for layer in part.modules()):
            vars(part)["save_pretrained"] = _refuse
