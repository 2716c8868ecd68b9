"""Recognises the experts of transformers models, and puts `fourge.nn.Experts` in their place.

`experts_form` reads no weights, so it also serves a module on the meta device.
"""

import functools
from dataclasses import asdict, dataclass
from typing import Any

from torch import Tensor, nn

from fourge.conversion.fused_classes import own_class, subclass
from fourge.conversion.gate_probe import match_formula
from fourge.conversion.module_index import ModuleIndex
from fourge.nn.expert_formula import ExpertFormula
from fourge.nn.moe import Experts
from fourge.qtensor import QTensor

# transformers is optional and slow to import, so its code is known by name.
_INTERFACE = ("transformers.integrations.moe", "use_experts_implementation.<locals>.wrapper.<locals>.forward")
_LLAMA4_EXPERTS = ("transformers.models.llama4.modeling_llama4", "Llama4TextExperts.forward")
_LLAMA4_BLOCK = ("transformers.models.llama4.modeling_llama4", "Llama4TextMoe.forward")


def _forward_of(module: nn.Module) -> tuple[str, str] | None:
    """Where the code that a call runs was written, whatever name a decorator gave it."""
    forward = type(module).forward
    if "forward" in vars(module) or not hasattr(forward, "__code__"):
        return None
    return forward.__globals__["__name__"], forward.__code__.co_qualname


def is_experts(module: nn.Module) -> bool:
    """Whether a module holds experts as stacks, be they ones that can be converted or not."""
    if isinstance(module, Experts) or _forward_of(module) == _INTERFACE:
        return True
    named_so = any("Experts" in base.__name__ for base in type(module).__mro__)
    return named_so and any(weight.dim() == 3 for weight in module.parameters(recurse=False))


@dataclass(frozen=True)
class ExpertsForm:
    """What a model's experts compute, and how they hold their weights."""

    formula: ExpertFormula
    transposed: bool
    """Whether the module's own parameters are `[E, K, N]`."""
    has_bias: bool
    weights_on_input: bool = False

    @property
    def weight_names(self) -> tuple[str, str]:
        return "gate_up_proj" if self.formula.gated else "up_proj", "down_proj"

    @property
    def bias_names(self) -> tuple[str, ...]:
        return tuple(f"{name}_bias" for name in self.weight_names) if self.has_bias else ()

    def stacks(self, module: nn.Module) -> list[Tensor]:
        """The module's two weights, as `[E, N, K]`."""
        weights = (module.get_parameter(name).detach() for name in self.weight_names)
        return [weight.mT if self.transposed else weight for weight in weights]

    def build(self, gate_up: QTensor, down: QTensor, **options: Any) -> Experts:
        """`gate_up` has the module's own order of rows. Options: biases, input scales and precision."""
        return Experts(
            gate_up, down, weights_on_input=self.weights_on_input, **asdict(self.formula), **options
        )


def _llama4_gate(module: Any, z: Tensor) -> Any:
    gate, up = z.chunk(2, dim=-1)
    return module.act_fn(gate) * up


def experts_form(module: Any, parent: nn.Module) -> ExpertsForm | str:
    """The form of experts that `fourge.moe` computes, or else the reason why it does not."""
    if isinstance(module, Experts):
        return "already quantized"
    llama4 = _forward_of(module) == _LLAMA4_EXPERTS and _forward_of(parent) == _LLAMA4_BLOCK
    if not llama4 and _forward_of(module) != _INTERFACE:
        return "has a forward pass of its own"
    if getattr(module, "has_post_expert_norm", False):
        return "normalizes each expert's result"
    if getattr(module, "_is_expert_parallel", False):
        return "holds only one rank's experts"
    gated, transposed, has_bias = (
        (True, True, False) if llama4 else (module.has_gate, module.is_transposed, module.has_bias)
    )
    outline = ExpertsForm(ExpertFormula(gated=gated), transposed, has_bias)
    tensors = dict(module.named_parameters()) | dict(module.named_buffers())
    if set(tensors) != {*outline.weight_names, *outline.bias_names}:
        return "holds other tensors than two weights and their biases"
    if any(type(tensor) is not nn.Parameter for tensor in tensors.values()):
        return "has a weight that is not a plain parameter"
    function = module._apply_gate if gated and not llama4 else module.act_fn
    function = functools.partial(_llama4_gate, module) if llama4 else function
    formula = match_formula(function, outline.stacks(module)[0].shape[1], gated)
    if formula is None:
        return "has an activation that fourge.moe does not compute"
    return ExpertsForm(formula, transposed, has_bias, weights_on_input=llama4)


@functools.cache
def _llama4_block_class(base: type[nn.Module]) -> type[nn.Module]:
    """Llama-4's own block gives every token to every expert, with a weight of zero for most."""

    def forward(self: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        x = hidden_states.reshape(-1, self.hidden_dim)
        scores, logits = self.router(x)
        ids = logits.topk(self.router.top_k, dim=1).indices
        return self.experts(x, ids, scores.gather(1, ids), residual=self.shared_expert(x)), logits

    return subclass(_llama4_block_class, base, forward=forward)


def replace_experts(index: ModuleIndex, name: str, experts: Experts) -> None:
    """Puts what an `ExpertsForm` built in the place of the module that it describes."""
    for block in map(index.parent, index.aliases(name)):
        if _forward_of(block) == _LLAMA4_BLOCK:
            block.__class__ = _llama4_block_class(own_class(block))
    index.replace(name, experts)
