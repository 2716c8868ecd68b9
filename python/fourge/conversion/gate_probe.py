"""Finds which of `fourge.moe`'s formulas a model's own gate function computes, from its values."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from fourge.nn.expert_formula import ACTIVATIONS, ExpertFormula

_SMALL = 0.25  # below any clamp
_HUGE = 1e6  # above any
_DIGITS = 5  # of a constant: a gate function may compute in fp32


def _rounded(value: float) -> float:
    return float(f"{value:.{_DIGITS}g}")


def _formulas(
    function: Callable[[Tensor], Tensor], width: int, layout: ExpertFormula
) -> Iterator[ExpertFormula]:
    """Three values give the constants of act(gate) * (up + offset), if that is what `function` is."""
    z = torch.empty(3, width, dtype=torch.float64)
    gate_columns, up_columns = layout.halves(torch.arange(width))
    z[:, gate_columns] = _SMALL
    z[:, up_columns] = z.new_tensor([[0], [_SMALL], [_HUGE]])
    at_zero, at_small, at_huge = function(z)[:, 0].tolist()
    activated = (at_small - at_zero) / _SMALL
    if not activated > 0:
        return
    offset = at_zero / activated
    limit = _rounded(at_huge / activated - offset)
    formula = replace(layout, up_offset=_rounded(offset), clamp=limit if 0 < limit < _HUGE / 2 else None)
    for activation in ACTIVATIONS:
        yield replace(formula, activation=activation)
    if _SMALL / 2 < activated < _SMALL:
        yield replace(formula, gate_alpha=_rounded(math.log(activated / (_SMALL - activated)) / _SMALL))


def _samples(width: int) -> Tensor:
    """Of both signs, from 0.001 to 100,000, so that any bend or limit shows."""
    generator = torch.Generator().manual_seed(0)
    shape = (2**14 // width + 2, width)
    sizes = 10 ** torch.empty(shape, dtype=torch.float64).uniform_(-3, 5, generator=generator)
    return sizes * (2 * torch.randint(2, shape, generator=generator) - 1)


def match_formula(function: Callable[[Tensor], Tensor], width: int, gated: bool) -> ExpertFormula | None:
    """`function` takes `[tokens, width]` results of the first product, and holds no tensors."""
    candidates: Iterator[ExpertFormula] = (ExpertFormula(name, gated=False) for name in ACTIVATIONS)
    if gated:
        layouts = (ExpertFormula(interleave=runs, up_first=up) for runs in (None, 1) for up in (False, True))
        candidates = itertools.chain.from_iterable(_formulas(function, width, one) for one in layouts)
    try:
        with torch.device("cpu"), torch.no_grad():
            z = _samples(width)
            values = function(z.clone()).double()
            for formula in candidates:
                # Where an activation all but vanishes, its spellings differ by their rounding.
                noise = 2e-6 * (1 + formula.halves(z)[1].abs() if gated else 1)
                expected = formula.plain(z)
                if ((values - expected).abs() <= 1e-4 * expected.abs() + noise).all():
                    return formula
    except Exception:  # other people's code may raise anything on inputs that it did not expect
        return None
    return None
