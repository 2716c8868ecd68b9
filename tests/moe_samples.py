"""Seeded layers of experts, their routings, and the arguments of calls to them."""

import dataclasses
import functools

import torch

from samples import gaussian, operand, quantized


def uniform(*shape, seed):
    return torch.rand(shape, generator=torch.Generator().manual_seed(seed))


@functools.cache
def experts(device, count, rows, columns, format="nvfp4", scope="expert", seed=0):
    """Gaussian weights that keep their input's size. Shared between tests, so not to be written to.

    `scope` is what a global scale covers: "stack", "expert" or "row". They differ, so that a wrong one shows.
    """
    size = max(columns, 1) ** -0.5
    shape = {"stack": (), "expert": (count,), "row": (count, rows)}[scope]
    scale = (1 + 3 * uniform(*shape, seed=seed)) * (size / 400 if format == "nvfp4" else 1)
    values = size * gaussian(device, count, rows, columns, seed=seed)
    return quantized(values, format, global_scale=scale.to(device), stacked=True)


def expert_ids(kind, tokens, k, count, seed=0):
    """`kind` is a name, or a tuple with the number of pairs for each expert."""
    draws = uniform(tokens, k, seed=seed)
    if isinstance(kind, tuple):
        ids = torch.arange(-1, len(kind)).repeat_interleave(torch.tensor([tokens * k - sum(kind), *kind]))
        return ids[draws.flatten().argsort()].view(tokens, k)
    if kind == "distinct":
        return uniform(tokens, count, seed=seed).topk(k).indices
    return {
        "skewed": (count * draws**4).long(),
        "skipping": (count * draws).long().where(uniform(tokens, k, seed=seed + 2) > 1 / 3, -1),
        "last": torch.full((tokens, k), count - 1),
        "none": torch.full((tokens, k), -1),
    }[kind]


def routing(device, kind, tokens, k, count, seed=0, id_dtype=torch.int32, weight_dtype=torch.float32):
    """A skipped slot's weight is NaN."""
    ids = expert_ids(kind, tokens, k, count, seed)
    weights = (0.25 + uniform(tokens, k, seed=seed + 1)).where(ids >= 0, torch.nan)
    return {"expert_ids": ids.to(device, id_dtype), "expert_weights": weights.to(device, weight_dtype)}


def input_scale(device, kind, count, size):
    """For values whose dynamic scale would be about `size`. The small ones saturate NVFP4, and so show."""
    if kind in (None, "zero", "number"):
        return {None: None, "zero": 0.0, "number": size / 2}[kind]
    scales = size * (0.2 + uniform(count, seed=5))
    if kind == "some zero":
        scales[::2] = 0
    return (scales[0] if kind == "tensor" else scales).to(device)


@dataclasses.dataclass(frozen=True, eq=False)
class Layer:
    tokens: int = 70
    experts: int = 4
    k: int = 2
    hidden: int = 256
    inner: int = 128
    outputs: int | None = None  # by default, `hidden`
    routing: str | tuple = "distinct"
    format: str = "nvfp4"
    down_format: str | None = None
    scope: str = "expert"
    x: torch.dtype | str = torch.bfloat16  # as samples.operand takes it
    id_dtype: torch.dtype = torch.int32
    weight_dtype: torch.dtype = torch.float32
    biases: str | None = None  # "each" or "shared"
    input_scales: str | None = None
    residual: torch.dtype | None = None
    options: dict = dataclasses.field(default_factory=dict)

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    def routed(self, device, kind=None, seed=0):
        shape = self.tokens, self.k, self.experts
        return routing(device, kind or self.routing, *shape, seed, self.id_dtype, self.weight_dtype)

    def down(self, device):
        rows = self.hidden if self.outputs is None else self.outputs
        return experts(device, self.experts, rows, self.inner, self.down_format or self.format, self.scope, 1)

    def arguments(self, device, precision="w4a16"):
        """The keywords of fourge.moe."""
        rows = self.inner * (2 if self.options.get("gated", True) else 1)
        down = self.down(device)
        given = {
            "x": operand(gaussian(device, self.tokens, self.hidden, dtype=torch.float32, seed=3), self.x),
            "gate_up": experts(device, self.experts, rows, self.hidden, self.format, self.scope),
            "down": down,
            **self.routed(device),
            "precision": precision,
            **self.options,
        }
        if self.biases:
            stack = (self.experts,) if self.biases == "each" else ()
            given["gate_up_bias"] = gaussian(device, *stack, rows, seed=4) / 2
            given["down_bias"] = gaussian(device, *stack, down.shape[1], dtype=torch.float32, seed=5) / 4
        if self.input_scales:
            given["gate_up_input_scale"] = input_scale(device, self.input_scales, self.experts, 3 / 2688)
            given["down_input_scale"] = input_scale(device, self.input_scales, self.experts, 4 / 2688)
        if self.residual:
            given["residual"] = gaussian(device, self.tokens, down.shape[1], dtype=self.residual, seed=6) / 2
        return given

    def down_arguments(self, device, precision="w4a16"):
        """The keywords of fourge.moe_down. A quantized `x` stands for h."""
        gate, up = gaussian(device, 2, self.tokens, self.k, self.inner, dtype=torch.float32, seed=3)
        plain = isinstance(self.x, torch.dtype)
        return {
            "gate": operand(gate if plain else gate.flatten(0, 1), self.x),
            "up": up.to(self.x) if plain else None,
            "down": self.down(device),
            **self.routed(device),
            "precision": precision,
            "input_scale": input_scale(device, self.input_scales, self.experts, 4 / 2688 if plain else 3),
            **self.options,
        }


def with_loads(*loads, k=2, **sizes):
    """Each expert receives just this many pairs."""
    return Layer(tokens=sum(loads) // k + 1, experts=len(loads), k=k, routing=loads, **sizes)


def received(ids, count):
    """What expert_counts grows by."""
    return ids[(ids >= 0) & (ids < count)].bincount(minlength=count).int()
