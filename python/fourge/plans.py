"""Asks how a product or a mixture of experts would run, without running it."""

import inspect
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from fourge._call import call
from fourge._library import device_number, native, plan_linear_op, plan_moe_down_op, plan_moe_op
from fourge._product import (
    NO_GATE,
    gate_arguments,
    moe_arguments,
    moe_down_arguments,
    new_preactivation,
    product_arguments,
)
from fourge.experts import moe, moe_down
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


@torch.no_grad()
def plan_linear(*arguments: Any, **keywords: Any) -> Plan:
    """Takes the arguments of `linear`, and writes to none. A bad one raises ValueError, as there."""
    return _plan(plan_linear_op, product_arguments(NO_GATE, None, **_by_name(linear, arguments, keywords)))


@torch.no_grad()
def plan_gated_linear(*arguments: Any, **keywords: Any) -> Plan:
    """Takes the arguments of `gated_linear`; see `plan_linear`."""
    given = _by_name(gated_linear, arguments, keywords)
    gate = gate_arguments(*(given.pop(name) for name in inspect.signature(gate_arguments).parameters))
    preactivation = given.pop("preactivation_out")
    if given.pop("return_preactivation") and preactivation is None:
        preactivation = new_preactivation(given["x"], given["w"], given["out_dtype"], given["out"])
    return _plan(plan_linear_op, product_arguments(gate, preactivation, **given))


@torch.no_grad()
def plan_moe(*arguments: Any, **keywords: Any) -> Plan:
    """Takes the arguments of `moe`; see `plan_linear`. The plan never depends on the ids' values."""
    return _plan(plan_moe_op, moe_arguments(**_by_name(moe, arguments, keywords)))


@torch.no_grad()
def plan_moe_down(*arguments: Any, **keywords: Any) -> Plan:
    """Takes the arguments of `moe_down`; see `plan_moe`."""
    return _plan(plan_moe_down_op, moe_down_arguments(**_by_name(moe_down, arguments, keywords)))


def linear_configs(device: torch.device | str = "cpu") -> list[str]:
    """The kernels that the products have for a device, by the names that `config` takes."""
    return _configs(native.fourge_linear_config, device)


def moe_configs(device: torch.device | str = "cpu") -> list[str]:
    """The kernels that `moe` and `moe_down` have for a device, by the names that `config` takes."""
    return _configs(native.fourge_moe_config, device)


def _configs(name_at: Callable[[int, int], bytes], device: torch.device | str) -> list[str]:
    number = device_number(torch.device(device))
    names = (name_at(number, index) for index in itertools.count())
    return [name.decode() for name in itertools.takewhile(bool, names)]


def _by_name(
    function: Callable[..., Any], arguments: tuple[Any, ...], keywords: dict[str, Any]
) -> dict[str, Any]:
    bound = inspect.signature(function).bind(*arguments, **keywords)
    bound.apply_defaults()
    return bound.arguments


def _plan(operator: Any, arguments: tuple[Any, ...]) -> Plan:
    supported, text, workspace = call(operator, *arguments)
    return Plan(True, text, workspace) if supported else Plan(False, None, 0, text)
