"""Routers and mixtures of experts in fp64 PyTorch, and the error that each precision allows them."""

import dataclasses
import functools
import math

import torch

import reference
from bounds import ENOUGH, check_tokens, error_before_rounding, ratio
from samples import is_four_bit

# Decoding a stack takes longer than multiplying by it. The stack must not be written to afterwards.
stack_values = functools.lru_cache(maxsize=4)(reference.values)


def route(
    logits, top_k, *, scoring="softmax", bias=None, groups=1, top_groups=None, group_voters=2,
    renormalize=False, scale=1.0,
):  # fmt: skip
    """Ids, weights, and for each token the smallest gap between scores that decided anything."""
    scores = logits.double().softmax(-1) if scoring == "softmax" else logits.double().sigmoid()
    merits = scores if bias is None else scores + bias.double()
    margin = torch.full_like(scores[..., 0], math.inf)

    def best(values, count):
        ordered, order = values.sort(descending=True, stable=True)
        ordered = torch.nn.functional.pad(ordered, (0, 1), value=-math.inf)[..., : count + 1]
        return order[..., :count], torch.minimum(margin, (-ordered.diff()).amin(-1))

    if top_groups not in (None, groups):
        members = merits.unflatten(-1, (groups, -1))
        kept, margin = best(members.topk(group_voters).values.sum(-1), top_groups)
        is_kept = torch.zeros_like(members[..., 0], dtype=torch.bool).scatter(-1, kept, True)
        merits = members.where(is_kept[..., None], -math.inf).flatten(-2)
    ids, margin = best(merits, top_k)
    weights = scores.gather(-1, ids)
    return ids, scale * (weights / weights.sum(-1, keepdim=True) if renormalize else weights), margin


def values(x):
    """Only the library can read w4a8."""
    return x.dequantize().double() if getattr(x, "format", None) == "w4a8" else reference.values(x)


def per_pair(scale, ids):
    """One number or `[E]`, as `[pairs, 1]`. None is zero."""
    scale = torch.as_tensor(0.0 if scale is None else scale, dtype=torch.float32, device=ids.device).flatten()
    return scale[ids.clamp(0, len(scale) - 1)].double()[:, None]


def as_w4a4(rows, w, ids, input_scale):
    if rows.numel() == 0:
        return rows.double()
    given = per_pair(input_scale, ids)
    scale = torch.where(given == 0, reference.dynamic_global_scale(rows, w.format, per_row=True), given)
    return reference.dequantize(*reference.quantize(rows, w.format, w.block, scale), w.format, w.block, scale)


def project(rows, w, ids, bias=None):
    """Each pair's row by its own expert."""
    result = rows.new_zeros(len(rows), w.shape[1])
    if w.codes.numel():
        experts, loads = ids.unique(return_counts=True)
        for expert, pairs in zip(experts.tolist(), ids.argsort().split(loads.tolist()), strict=True):
            result[pairs] = rows[pairs] @ stack_values(w)[expert].T
    return result if bias is None else result + bias.double().expand(w.shape[:2])[ids]


def pairs_of(expert_ids, expert_weights):
    """The ids, with any valid one for a skipped slot, and the weights as a column."""
    return expert_ids.flatten().long().clamp(min=0), expert_weights.double().reshape(-1, 1)


def add_up(terms, expert_ids):
    return terms.view(*expert_ids.shape, terms.shape[-1]).where(expert_ids[..., None] >= 0, 0).sum(-2)


def moe(
    x, gate_up, down, expert_ids, expert_weights, *, activation="silu", gated=True, gate_up_bias=None,
    down_bias=None, precision="w4a16", gate_up_input_scale=None, down_input_scale=None,
    weights_on_input=False, residual=None, out_dtype=None, **gate,
):  # fmt: skip
    ids, weights = pairs_of(expert_ids, expert_weights)
    plain = isinstance(x, torch.Tensor)
    rows = values(x).flatten(0, -2).repeat_interleave(expert_ids.shape[-1], 0)
    if weights_on_input:
        rows, weights = rows * weights, 1
    if precision == "w4a4" and plain:
        rows = as_w4a4(rows.float().to(x.dtype), gate_up, ids, gate_up_input_scale)
    z = project(rows, gate_up, ids, gate_up_bias)
    hidden = reference.gate(z, activation, **gate) if gated and z.numel() else activate(z, activation)
    hidden = hidden.to(x.dtype if plain else torch.bfloat16).double()
    if precision == "w4a4":
        hidden = as_w4a4(hidden, down, ids, down_input_scale)
    total = add_up(weights * project(hidden, down, ids, down_bias), expert_ids)
    return total if residual is None else total + residual.double()


def activate(z, activation):
    return z if activation is None else reference.ACTIVATIONS[activation](z)


def moe_down(
    gate, up, down, expert_ids, expert_weights, *, activation="silu", precision="w4a16", input_scale=None
):
    ids, weights = pairs_of(expert_ids, expert_weights)
    hidden = (
        values(gate) if up is None else (activate(gate.double(), activation) * up.double()).to(gate.dtype)
    )
    hidden = hidden.double().flatten(0, -2)
    if not isinstance(gate, torch.Tensor):
        scale = per_pair(input_scale, ids)
        hidden = hidden * scale.where(scale != 0, 1)
    elif precision == "w4a4":
        hidden = as_w4a4(hidden, down, ids, input_scale)
    return add_up(weights * project(hidden, down, ids), expert_ids)


@dataclasses.dataclass(frozen=True)
class Limits:
    """Relative error for 64 or more tokens together, for the worst token, and for the median one."""

    whole: float
    token: float
    median: float = math.inf

    def check(self, result, exact, label):
        check_tokens(result, exact, self.token, label)
        if result.numel() == 0:
            return
        error, size = (
            error_before_rounding(result, exact).norm(dim=-1).flatten(),
            exact.norm(dim=-1).flatten(),
        )
        whole, median = torch.stack([ratio(error.norm(), size.norm()), ratio(error, size).median()]).tolist()
        assert len(error) < ENOUGH or whole <= self.whole, f"{label}: {whole:.3g} in all (limit {self.whole})"
        assert median <= self.median, f"{label}: median token {median:.3g} (limit {self.median})"


# One rounding of h can flip a code, which moves that token far more than the others.
FLIPPED_CODES = Limits(0.02, 0.25, median=0.02)


def exact_limits(x, result_dtype, products):
    """With operands as given. An 8-bit x adds 0.5% to each product that reads it."""
    coarse = not isinstance(x, torch.Tensor) or torch.bfloat16 in (x.dtype, result_dtype)
    eight_bit = not isinstance(x, torch.Tensor) and not is_four_bit(x)
    # Without bf16: 1e-3 each for two TF32 products, the activation, and roundings to fp16.
    limit = (0.008 if coarse else 0.004) + (0.005 * products if eight_bit else 0)
    return Limits(limit, limit)


def moe_limits(x, result_dtype, precision):
    if precision == "w4a16":
        return exact_limits(x, result_dtype, products=2)
    return Limits(0.08, 0.14) if precision == "w4a8" else FLIPPED_CODES


def moe_down_limits(gate, result_dtype, precision):
    if precision == "w4a8":
        return Limits(0.04, 0.07)
    if precision == "w4a4" and isinstance(gate, torch.Tensor):
        return FLIPPED_CODES
    return exact_limits(gate, result_dtype, products=1)
