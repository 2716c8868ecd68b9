"""Holds a gate and an up projection as one matrix, while each stays a layer with its own state."""

from typing import Any

import torch
from torch import Tensor, nn

from fourge.nn.linear import Linear
from fourge.qtensor import QTensor, cat


def _concatenated(layers: list[Linear]) -> Linear:
    first = layers[0]
    biases = [layer.bias.detach() for layer in layers if layer.bias is not None]
    bias = torch.cat(biases) if biases else None
    return Linear(
        cat([layer.qweight for layer in layers]), bias, precision=first.precision, dtype=first.dtype
    )


class JoinedLinear(Linear):
    """The only storage of two `JoinedHalf` layers, which save and load it under their own names."""

    @classmethod
    def join(cls, first: Linear, second: Linear) -> "JoinedLinear":
        """Moves the tensors of two layers alike into one. The layers become its halves, in place."""
        whole = _concatenated([first, second])
        joined = cls(whole.qweight, whole.bias, precision=whole.precision, dtype=whole.dtype)
        for index, layer in enumerate((first, second)):
            one_scale = layer.qweight.global_scale.dim() == 0
            layer._buffers.clear()
            layer._parameters.clear()
            layer.__class__ = JoinedHalf
            # Set directly, so that the whole does not become a child of each half.
            vars(layer).update(_whole=joined, _index=index, _one_scale=one_scale)
        return joined.train(first.training)

    def half_layer(self, index: int, one_scale: bool) -> Linear:
        """A copy of the first or second half of the rows."""
        rows = self.out_features // 2
        qweight = self.qweight.narrow(0, index * rows, rows)
        if one_scale:
            qweight.global_scale = qweight.global_scale[0].clone()
        bias = None if self.bias is None else self.bias.detach().chunk(2)[index].clone()
        return Linear(qweight, bias, precision=self.precision, dtype=self.dtype)

    def write_half(self, index: int, layer: Linear, assign: bool) -> None:
        other = self.half_layer(1 - index, one_scale=False)
        device = layer.qweight.device
        other = other.to_empty(device=device) if self.qweight.codes.is_meta else other.to(device)
        if layer.bias is not None:
            other.to(layer.bias.dtype)
        whole = _concatenated([other, layer] if index else [layer, other])
        metadata = {"assign_to_params_buffers": assign}
        super()._load_from_state_dict(whole.state_dict(), "", metadata, True, [], [], [])

    def _save_to_state_dict(self, *arguments: Any) -> None:
        """The halves do."""

    def _load_from_state_dict(self, *arguments: Any) -> None:
        """The halves do."""


class JoinedHalf(Linear):
    """A layer whose rows lie in a `JoinedLinear`. Reading or calling it copies them for the moment."""

    _whole: JoinedLinear
    _index: int
    _one_scale: bool

    def __setattr__(self, name: str, value: Any) -> None:
        # Nothing would read such a tensor, as `torch.func.functional_call` sets them.
        if name in ("codes", self._scales_name, "global_scale"):
            raise RuntimeError(
                f"cannot set {name} of a layer that is joined to another: "
                "load a state, or call fourge.conversion.unfuse first"
            )
        super().__setattr__(name, value)

    def separate(self) -> None:
        """Makes this an ordinary layer again, in place."""
        alone = self._alone()
        del self._whole, self._index, self._one_scale
        self.__class__ = Linear  # type: ignore[assignment]
        self._buffers.update(alone._buffers)
        self._parameters.update(alone._parameters)

    def _alone(self) -> Linear:
        return self._whole.half_layer(self._index, self._one_scale)

    @property
    def qweight(self) -> QTensor:
        """A copy: to change the layer, write to the joined weight."""
        return self._whole.qweight.narrow(0, self._index * self.out_features, self.out_features)

    @property
    def bias(self) -> Tensor | None:  # type: ignore[override]
        bias: nn.Parameter | None = self._whole.bias
        return None if bias is None else bias.narrow(0, self._index * self.out_features, self.out_features)

    def forward(self, input: Tensor) -> Tensor:
        return self._through_linear(input)

    def _device(self) -> torch.device:
        return self._whole._device()

    def _save_to_state_dict(self, *arguments: Any) -> None:
        self._alone()._save_to_state_dict(*arguments)

    def _load_from_state_dict(self, state: Any, prefix: str, metadata: Any, *findings: Any) -> None:
        alone = self._alone()
        alone._load_from_state_dict(state, prefix, metadata, *findings)
        self._whole.write_half(self._index, alone, metadata.get("assign_to_params_buffers", False))
