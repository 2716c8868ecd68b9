"""Mixtures of experts over 4-bit weights."""

from collections.abc import Callable
from dataclasses import fields, replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from fourge._scales import scale_tensor
from fourge.experts import moe, route
from fourge.functional import gated_linear
from fourge.nn.expert_formula import ExpertFormula
from fourge.nn.linear import Linear, as_bias
from fourge.nn.quantized import QuantizedModule
from fourge.qtensor import QTensor, quantize


class Projection(QuantizedModule):
    """Holds one projection of every expert, under the keys that a `Linear` has."""

    bias: nn.Parameter | None
    input_scale: Tensor | None

    def __init__(self, qweight: QTensor, bias: Tensor | None, input_scale: Tensor | float | None) -> None:
        # A stack is stored as a matrix is, but the base class admits only a matrix's codes.
        super().__init__(replace(qweight, codes=qweight.codes.flatten(0, 1)), None)
        self.codes = qweight.codes
        if input_scale is not None:
            input_scale = scale_tensor(
                "Experts: an input scale", input_scale, qweight.device, may_be_zero=True
            )
        self.register_parameter("bias", as_bias(bias))
        self.register_buffer("input_scale", None if input_scale is None else input_scale.detach())

    def extra_repr(self) -> str:
        return f"{list(self.qweight.shape)}, bias={self.bias is not None}, format={self.format}"


class Experts(nn.Module):
    """Computes `fourge.moe` for a routing that the caller makes, for inference.

    `gate_up` is `[E, 2I, H]`, or `[E, I, H]` unless `gated`, and `down` is `[E, H, I]`. The module shares
    their memory. The keywords are those of `fourge.moe`; `formula` takes `activation`, `gated`, `interleave`,
    `up_first`, `clamp`, `gate_alpha` and `up_offset`.
    """

    def __init__(
        self,
        gate_up: QTensor,
        down: QTensor,
        *,
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        gate_up_input_scale: Tensor | float | None = None,
        down_input_scale: Tensor | float | None = None,
        precision: str = "w4a16",
        weights_on_input: bool = False,
        **formula: Any,
    ) -> None:
        super().__init__()
        for name, weight in (("gate_up", gate_up), ("down", down)):
            if not isinstance(weight, QTensor) or not weight.stacked:
                found = weight if isinstance(weight, QTensor) else f"a {type(weight).__name__}"
                raise ValueError(f"Experts: {name} is {found}, but must be a stacked QTensor; see from_float")
        self.gate_up = Projection(gate_up, gate_up_bias, gate_up_input_scale)
        self.down = Projection(down, down_bias, down_input_scale)
        self.num_experts, _, self.in_features = gate_up.shape
        self.out_features = down.shape[1]
        self.formula = ExpertFormula(**formula)
        self.precision, self.weights_on_input = precision, weights_on_input
        # A call without tokens refuses bad arguments now, and not in the middle of a model's first pass.
        x = torch.empty(0, self.in_features, dtype=torch.bfloat16, device=gate_up.device)
        with torch.no_grad():
            self.forward(x, x.new_empty(0, 1, dtype=torch.int32), x.new_empty(0, 1))

    @classmethod
    def from_float(cls, gate_up: Tensor, down: Tensor, *, format: str = "nvfp4", **options: Any) -> Self:
        """Quantizes plain stacks. An expert's gate and up projection share one global scale."""
        return cls(*(quantize(weight, format, stacked=True) for weight in (gate_up, down)), **options)

    def forward(
        self, x: Tensor, expert_ids: Tensor, expert_weights: Tensor, *, residual: Tensor | None = None
    ) -> Tensor:
        # Reading the tables directly avoids Module.__getattr__, which is slow beside one token's experts.
        parts: dict[str, Any] = self._modules
        up, down, formula = parts["gate_up"], parts["down"], self.formula
        return moe(
            x, up.qweight, down.qweight, expert_ids, expert_weights,
            gate_up_bias=up._parameters["bias"], gate_up_input_scale=up._buffers["input_scale"],
            down_bias=down._parameters["bias"], down_input_scale=down._buffers["input_scale"],
            activation=formula.activation, gated=formula.gated, interleave=formula.interleave,
            up_first=formula.up_first, clamp=formula.clamp, gate_alpha=formula.gate_alpha,
            up_offset=formula.up_offset, precision=self.precision, weights_on_input=self.weights_on_input,
            residual=residual,
        )  # fmt: skip

    def _load_from_state_dict(self, state: Any, prefix: str, *arguments: Any) -> None:
        super()._load_from_state_dict(state, prefix, *arguments)
        if f"{prefix}down_proj" in state:
            errors: list[str] = arguments[-1]
            errors.append(
                f"the state holds {prefix}down_proj unquantized. If an earlier Fourge converted its model, "
                "call fourge.migration.convert_like(model, state) in place of fourge.convert(model)"
            )

    def extra_repr(self) -> str:
        values = ((field, getattr(self.formula, field.name)) for field in fields(self.formula))
        shown = [f"{field.name}={value}" for field, value in values if value != field.default]
        return ", ".join(
            [f"precision={self.precision}", *shown, *["weights_on_input"] * self.weights_on_input]
        )


class MoE(nn.Module):
    """A whole block: experts(x, *route(router(x), top_k)), plus a shared expert's result.

    Args:
        router: Makes `[..., E]` logits, such as an unquantized `nn.Linear`.
        experts: The routed experts.
        top_k: Experts for each token.
        shared: The first layer and the down projection of an expert that every token passes. It has the
            routed experts' activation, gate, clamp and order of rows, but may have another inner width.
        shared_gate: Makes `[..., 1]`, whose sigmoid multiplies the shared expert's result.
        selection_bias: `fourge.route`'s `bias`. It stays fp32 when the block is cast.
        routing: The other keywords of `fourge.route`.
    """

    selection_bias: Tensor | None
    shared_gate_up: Linear | None
    shared_down: Linear | None

    def __init__(
        self,
        router: nn.Module,
        experts: Experts,
        top_k: int,
        *,
        shared: tuple[Linear, Linear] | None = None,
        shared_gate: nn.Module | None = None,
        selection_bias: Tensor | None = None,
        **routing: Any,
    ) -> None:
        super().__init__()
        if not isinstance(router, nn.Module):
            raise ValueError(f"MoE: router is a {type(router).__name__}, but must be a torch.nn.Module")
        if not isinstance(experts, Experts):
            raise ValueError(f"MoE: experts is a {type(experts).__name__}, but must be a fourge.nn.Experts")
        if (outputs := getattr(router, "out_features", experts.num_experts)) != experts.num_experts:
            raise ValueError(
                f"MoE: router has {outputs} outputs, but there are {experts.num_experts} experts"
            )
        if shared is not None:
            _check_shared(shared, experts)
        elif shared_gate is not None:
            raise ValueError("MoE: shared_gate is given, but there is no shared expert")
        self.router, self.experts, self.top_k, self.routing = router, experts, top_k, routing
        self.shared_gate_up, self.shared_down = shared or (None, None)
        self.shared_gate = shared_gate
        bias = None if selection_bias is None else selection_bias.detach().float()
        self.register_buffer("selection_bias", bias)
        logits = torch.empty(0, experts.num_experts, device=experts.down.qweight.device)
        route(logits, top_k, bias=bias, **routing)  # refuses bad arguments now

    def _shared_result(self, x: Tensor) -> Tensor | None:
        up, down, formula = self.shared_gate_up, self.shared_down, self.experts.formula
        if up is None or down is None:
            return None
        gate: dict[str, Any] = {}
        if formula.gated:
            gate = {
                "operation": gated_linear, "interleave": formula.interleave, "up_first": formula.up_first,
                "clamp": formula.clamp, "gate_alpha": formula.gate_alpha, "up_offset": formula.up_offset,
            }  # fmt: skip
        hidden = up.product(x, up.qweight, up.bias, activation=formula.activation, **gate)
        result: Tensor = down(hidden)
        return result if self.shared_gate is None else result * self.shared_gate(x).sigmoid()

    def forward(self, x: Tensor) -> Tensor:
        ids, weights = route(self.router(x), self.top_k, bias=self.selection_bias, **self.routing)
        result: Tensor = self.experts(x, ids, weights, residual=self._shared_result(x))
        return result

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        exact = self.selection_bias
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        if exact is not None and self.selection_bias is not None and self.selection_bias.dtype != exact.dtype:
            self.selection_bias = exact.to(self.selection_bias.device)
        return self

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in ({"top_k": self.top_k} | self.routing).items())


def _check_shared(shared: object, experts: Experts) -> None:
    layers = shared if isinstance(shared, tuple | list) else ()
    if len(layers) != 2 or not all(isinstance(layer, Linear) and not layer.activation for layer in layers):
        raise ValueError(f"MoE: shared is {shared}, but must be a pair of fourge.nn.Linear, unactivated")
    found, inner = [list(layer.qweight.shape) for layer in layers], layers[1].in_features
    expected = [[inner * (1 + experts.formula.gated), experts.in_features], [experts.out_features, inner]]
    if found != expected:
        raise ValueError(f"MoE: shared has the shapes {found}, but beside these experts needs {expected}")
