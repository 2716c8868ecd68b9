"""Humming's indexed products as a whole layer, in the steps that vLLM takes with them.

Those are: sort, first product, Humming's activation kernel, second product, weighted sum.
"""

import json
from typing import Any

from humming.forward import may_process_input  # type: ignore[import-not-found]
from humming.tune import get_heuristics_config  # type: ignore[import-not-found]
from torch import Tensor

from fourge.bench.moe_glue import sort_into_blocks, weighted_sum
from fourge.nn.expert_formula import ExpertFormula

_INDEXED = json.dumps({"gemm_type": "indexed"})


def _activation(formula: ExpertFormula) -> dict[str, str]:
    """In CUDA C++, of the gate `a` and the up projection `b`."""
    gate, up = "a", "b"
    if formula.clamp is not None:
        limit = f"{float(formula.clamp)}f"
        gate, up = f"fminf(a, {limit})", f"fminf(fmaxf(b, -{limit}), {limit})"
    activated = {
        "silu": f"__fdividef({gate}, 1.f + __expf(-{float(formula.gate_alpha)}f * {gate}))",
        "gelu_tanh": f"0.5f * {gate} * (1.f + tanhf({gate} * (0.7978846f + 0.03567741f * {gate} * {gate})))",
        "relu2": f"fmaxf({gate}, 0.f) * fmaxf({gate}, 0.f)",
    }[formula.activation]
    if not formula.gated:
        return {"activation_type": "unary", "activation_impl": activated}
    return {
        "activation_type": "binary_interleaved" if formula.interleave else "binary_split",
        "activation_impl": f"({activated}) * ({up} + {float(formula.up_offset)}f)",
    }


class HummingMoe:
    def __init__(self, up: Any, down: Any, formula: ExpertFormula) -> None:
        self._up, self._down, self._activation = up, down, _activation(formula)
        self._tunings: dict[int, list[tuple[int, str]]] = {}

    def _tuning(self, pairs: int) -> list[tuple[int, str]]:
        """Each product's rows in a block, and Humming's own choice for this size: only that is compiled."""
        if pairs not in self._tunings:
            configs = [
                get_heuristics_config(layer.humming_config, shape_m=pairs, gemm_type="indexed")
                for layer in (self._up, self._down)
            ]
            self._tunings[pairs] = [(config["block_shape"][0], json.dumps(config)) for config in configs]
        return self._tunings[pairs]

    def __call__(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        tuning = self._tuning(ids.numel())
        orders = {rows: sort_into_blocks(ids, self._up.num_experts, rows) for rows in dict(tuning)}
        first, second = (
            dict(zip(("sorted_ids", "expert_ids", "num_tokens_padded"), orders[rows], strict=True))
            | {"tuning_config": config, "compute_config": _INDEXED, "valid_shape_m": ids.numel()}
            for rows, config in tuning
        )
        z = self._up(x, top_k=ids.shape[1], **first)
        hidden, _, token_scales = may_process_input(self._down.humming_config, z, **self._activation)
        return weighted_sum(self._down(hidden, input_scale=token_scales, **second), weights)
