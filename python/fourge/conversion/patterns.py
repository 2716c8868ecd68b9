"""The MLPs and norms that can be fused. Each is known by all that it computes, never by its name."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import nn

from fourge.conversion.expression import apply, expression
from fourge.nn import Linear
from fourge.nn.mlp import Activation
from fourge.nn.norm import Norm


def _activations(v: str) -> Iterator[tuple[str, str]]:
    """Each activation, in the ways in which PyTorch and transformers write it."""
    yield "silu", apply("silu", v)
    yield "silu", apply("mul", v, apply("sigmoid", v))
    yield "gelu", apply("gelu", v)
    yield "gelu_tanh", apply("gelu", v, "approximate='tanh'")
    cubic = apply("add", v, apply("mul", 0.044715, apply("pow", v, 3.0)))
    bend = apply("add", 1.0, apply("tanh", apply("mul", math.sqrt(2 / math.pi), cubic)))
    yield "gelu_tanh", apply("mul", apply("mul", 0.5, v), bend)
    yield "relu", apply("relu", v)
    yield "relu2", apply("square", apply("relu", v))


def match_activation(module: nn.Module) -> str | None:
    computed = expression(module)
    return next((name for name, activated in _activations("x") if activated == computed), None)


def _gates(gate: str, up: str, up_first: bool = False) -> Iterator[tuple[Activation, str]]:
    for name, activated in _activations(gate):
        yield Activation(name, gated=True, up_first=up_first), apply("mul", activated, up)


def _hidden_values(first: list[str]) -> Iterator[tuple[Activation, str]]:
    """What may enter the last layer, given the names of the one or two before it."""
    z, *others = (apply(f"<{name}>", "x") for name in first)
    if others:
        yield from _gates(z, others[0])
        return
    for name, activated in _activations(z):
        yield Activation(name), activated
    for last_dimension in ("dim=-1.0", -1.0):
        left, right = (apply("getitem", apply("chunk", z, 2.0, last_dimension), half) for half in (0.0, 1.0))
        yield from _gates(left, right)
        yield from _gates(right, left, up_first=True)


@dataclass(frozen=True)
class MlpPattern:
    first: list[str]
    """The name of the first layer, or those of the gate and the up projection."""
    down: str
    activation: Activation


def match_mlp(module: nn.Module) -> MlpPattern | None:
    names = [name for name, part in module.named_modules() if isinstance(part, Linear)]
    if len(names) not in (2, 3) or (computed := expression(module)) is None:
        return None
    for *first, down in itertools.permutations(names):
        for activation, hidden in _hidden_values(first):
            if computed == apply(f"<{down}>", hidden):
                return MlpPattern(first, down, activation)
    return None


def _rms_norms(eps: float) -> Iterator[str]:
    """Llama's, which rounds before the weight multiplies, and OLMo's, which rounds after it."""
    wide, own_type = apply("to", "x", torch.float32), apply("getattr", "x", "'dtype'")
    mean_square = apply("mean", apply("pow", wide, 2.0), -1.0, "keepdim=True")
    normed = apply("mul", wide, apply("rsqrt", apply("add", mean_square, eps)))
    yield apply("mul", "<weight>", apply("to", normed, own_type))
    yield apply("to", apply("mul", "<weight>", normed), own_type)


def match_norm(module: nn.Module, width: int) -> Norm | None:
    if formula := Norm.of_pytorch(module):
        return formula
    weight, eps = getattr(module, "weight", None), getattr(module, "variance_epsilon", None)
    eps = getattr(module, "eps", None) if eps is None else eps
    if not isinstance(weight, nn.Parameter) or weight.shape != (width,) or not isinstance(eps, float):
        return None
    return Norm(centred=False, eps=eps) if expression(module) in set(_rms_norms(eps)) else None
