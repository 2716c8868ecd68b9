"""The operators have no derivatives. This makes asking for one an error, raised by backward."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


# torch.compile traces backward while it compiles forward. An operator delays the error until it runs.
@torch.library.custom_op("fourge::refuse_gradient", mutates_args=())
def _refuse_gradient(gradient: Tensor) -> Tensor:
    raise RuntimeError(
        "fourge's operations are for inference and have no gradient; detach their inputs or their result"
    )


@_refuse_gradient.register_fake
def _(gradient: Tensor) -> Tensor:
    return gradient.new_empty(())


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, operator: Callable[..., Any], *arguments: Any) -> Any:
        ctx.inputs = [
            (argument.shape, argument.dtype) if needed else None
            for argument, needed in zip(arguments, ctx.needs_input_grad[1:], strict=True)
        ]
        return operator(*arguments)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        # An operator's last result is its floating-point one.
        refusal = _refuse_gradient(gradients[-1])
        return None, *(None if like is None else refusal.to(like[1]).expand(like[0]) for like in ctx.inputs)


def call(operator: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    """Calls an operator, through autograd only if a gradient could be asked of the result."""
    if torch.is_grad_enabled():
        for argument in arguments:
            if isinstance(argument, Tensor) and argument.requires_grad:
                return _NoGradient.apply(operator, *arguments)  # type: ignore[no-untyped-call]
    return operator(*arguments)
