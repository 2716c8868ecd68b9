"""Keeps a framework from saving quantized layers under names that nothing loads."""

from typing import Any, NoReturn

from torch import nn


def _refuse(*arguments: Any, **options: Any) -> NoReturn:
    raise ValueError("this model has Fourge's layers; save it with fourge.save_pretrained(model, folder)")


def refuse_framework_saving(model: nn.Module) -> None:
    """A plain function keeps no reference to the model, and survives copying and pickling."""
    if hasattr(model, "save_pretrained") and not hasattr(model, "peft_config"):  # that saves only adapters
        vars(model)["save_pretrained"] = _refuse
