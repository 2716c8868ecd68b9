"""Asks how a product would run, without running it."""

import inspect
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from fourge._call import call
from fourge._library import device_number, native, plan_linear_op
from fourge._product import NO_GATE, gate_arguments, new_preactivation, product_arguments
from fourge.functional import gated_linear, linear


@dataclass(frozen=True)
class Plan:
    """How a call would run on its tensors' device."""

    supported: bool
    """False for a valid call that this build, this device or the forced `config` cannot run."""
    kernel: str | None
    """As `config` takes it; "none" for an empty result, and None if the call is not supported."""
    workspace_bytes: int
    """The scratch memory that the call takes from PyTorch's allocator."""
    reason: str | None = None
    """Why the call is not supported."""


def plan_linear(*arguments: Any, **keywords: Any) -> Plan:
    """Takes the arguments of `linear`, and writes to none. A bad one raises ValueError, as there."""
    return _plan(NO_GATE, None, _by_name(linear, arguments, keywords))


def plan_gated_linear(*arguments: Any, **keywords: Any) -> Plan:
    """Takes the arguments of `gated_linear`; see `plan_linear`."""
    given = _by_name(gated_linear, arguments, keywords)
    gate = gate_arguments(*(given.pop(name) for name in inspect.signature(gate_arguments).parameters))
    preactivation = given.pop("preactivation_out")
    if given.pop("return_preactivation") and preactivation is None:
        preactivation = new_preactivation(given["x"], given["w"], given["out_dtype"], given["out"])
    return _plan(gate, preactivation, given)


def linear_configs(device: torch.device | str = "cpu") -> list[str]:
    """The kernels that the products have for a device, by the names that `config` takes."""
    number = device_number(torch.device(device))
    names = (native.fourge_linear_config(number, index) for index in itertools.count())
    return [name.decode() for name in itertools.takewhile(bool, names)]


def _by_name(
    function: Callable[..., Any], arguments: tuple[Any, ...], keywords: dict[str, Any]
) -> dict[str, Any]:
    bound = inspect.signature(function).bind(*arguments, **keywords)
    bound.apply_defaults()
    return bound.arguments


@torch.no_grad()
def _plan(gate: tuple[Any, ...], preactivation: torch.Tensor | None, given: dict[str, Any]) -> Plan:
    supported, text, workspace = call(plan_linear_op, *product_arguments(gate, preactivation, **given))
    return Plan(True, text, workspace) if supported else Plan(False, None, 0, text)
