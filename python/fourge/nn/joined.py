"""Holds layers that read one input as one matrix, while each stays a layer with its own state."""

import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fourge.nn.linear import Linear, as_bias
from fourge.nn.quantized import QuantizedModule
from fourge.nn.rows import row_range
from fourge.qtensor import QTensor, cat


def _concatenated(layers: Sequence[Linear]) -> tuple[QTensor, Tensor | None]:
    biases = [layer.bias.detach() for layer in layers if layer.bias is not None]
    return cat([layer.qweight for layer in layers]), torch.cat(biases) if biases else None


def can_join(layers: Sequence[Linear]) -> bool:
    kinds = {
        (one.in_features, one.format, one.block, one.qweight.element, one._device(), one.bias is None)
        for one in layers
    }
    return len(kinds) == 1 and len(set(layers)) == len(layers)


def _caller() -> int:
    return 0 if torch.compiler.is_compiling() else threading.get_ident()


class JoinedRows(QuantizedModule):
    """The only storage of some `JoinedPart` layers, which save and load it under their own names.

    It is no `nn.Linear`, so that no adapter is put on it, where nothing would call it.
    """

    bias: nn.Parameter | None

    def __init__(self, layers: Sequence[Linear]) -> None:
        """Moves the tensors of layers that `can_join` into one. The layers become its parts, in place."""
        qweight, bias = _concatenated(layers)
        super().__init__(qweight, layers[0].dtype)
        self.register_parameter("bias", as_bias(bias))
        self.sizes = tuple(layer.out_features for layer in layers)
        # For each thread that shares: its `contiguous`, and the unclaimed results followed by their input.
        self._shared: dict[int, tuple[bool, list[Tensor | None]]] = {}
        self.train(layers[0].training)
        for index, layer in enumerate(layers):
            one_scale = layer.qweight.global_scale.dim() == 0
            for name in self._buffers:
                del layer._buffers[name]
            layer._parameters.clear()
            layer.__class__ = JoinedPart
            # Set directly, so that the whole does not become a child of each part.
            vars(layer).update(
                _whole=self, _index=index, _start=sum(self.sizes[:index]), _one_scale=one_scale
            )

    def share(self, contiguous: bool) -> None:
        """From now on the first part to be called computes them all, and the others take their results.

        Some code takes views that a slice of columns would refuse, and needs them `contiguous`.
        """
        self._shared[_caller()] = contiguous, []

    def stop_sharing(self) -> None:
        self._shared.pop(_caller(), None)

    def shared_result(self, part: "JoinedPart", x: Tensor) -> Tensor | None:
        contiguous, shared = self._shared.get(_caller(), (False, None))
        if shared is None:
            return None
        if not shared:
            whole = part.forward_with(self, x)
            # Unlike split's, these results may be written to in place while gradients are enabled.
            if torch.is_grad_enabled():
                starts = [sum(self.sizes[:index]) for index in range(len(self.sizes))]
                shared.extend([whole.narrow(-1, *span) for span in zip(starts, self.sizes, strict=True)])
            else:
                shared.extend(whole.split_with_sizes(self.sizes, -1))
            shared.append(x)
        result = shared[part._index]
        if shared[-1] is not x or result is None:
            return None
        shared[part._index] = None
        return result.contiguous() if contiguous else result

    def part_layer(self, index: int, one_scale: bool) -> Linear:
        """A copy of one part's rows."""
        start, rows = sum(self.sizes[:index]), self.sizes[index]
        qweight = self.qweight.narrow(0, start, rows)
        if one_scale:
            qweight.global_scale = qweight.global_scale[0].clone()
        bias = None if self.bias is None else self.bias.detach().narrow(0, start, rows).clone()
        return Linear(qweight, bias, dtype=self.dtype)

    def write_part(self, index: int, layer: Linear, assign: bool) -> None:
        device, is_hollow = layer.qweight.device, self.qweight.codes.is_meta

        def like_layer(other: Linear) -> Linear:
            other = other.to_empty(device=device) if is_hollow else other.to(device)
            return other if layer.bias is None else other.to(layer.bias.dtype)

        parts = [
            layer if each == index else like_layer(self.part_layer(each, one_scale=False))
            for each in range(len(self.sizes))
        ]
        state = Linear(*_concatenated(parts)).state_dict()
        super()._load_from_state_dict(state, "", {"assign_to_params_buffers": assign}, True, [], [], [])

    def _save_to_state_dict(self, *arguments: Any) -> None:
        """The parts do."""

    def _load_from_state_dict(self, *arguments: Any) -> None:
        """The parts do."""

    def extra_repr(self) -> str:
        return f"rows={list(self.sizes)}, format={self.format}"


class JoinedPart(Linear):
    """A layer whose rows lie in a `JoinedRows`. It keeps its own settings and calibration."""

    _whole: JoinedRows
    _index: int
    _start: int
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
        del self._whole, self._index, self._start, self._one_scale
        self.__class__ = Linear  # type: ignore[assignment]
        self._buffers, self._parameters = alone._buffers, alone._parameters

    def _alone(self) -> Linear:
        alone = self._whole.part_layer(self._index, self._one_scale)
        alone._buffers.update(self._buffers)
        return alone

    @property
    def qweight(self) -> QTensor:
        """May be a copy: to change the layer, write to the joined weight."""
        return row_range(self._whole.qweight, self._start, self.out_features)

    @property
    def bias(self) -> Tensor | None:  # type: ignore[override]
        bias = self._whole.bias
        return None if bias is None else bias.narrow(0, self._start, self.out_features)

    def forward(self, input: Tensor) -> Tensor:
        result = self._whole.shared_result(self, input)
        if result is not None:
            return result
        return self.product(input, self.qweight, self.bias, activation=self.activation)

    def _device(self) -> torch.device:
        return self._whole._device()

    def _save_to_state_dict(self, *arguments: Any) -> None:
        self._alone()._save_to_state_dict(*arguments)

    def _load_from_state_dict(self, state: Any, prefix: str, metadata: Any, *findings: Any) -> None:
        alone = self._alone()
        alone._load_from_state_dict(state, prefix, metadata, *findings)
        if any(key.startswith(prefix) for key in state):
            self._whole.write_part(self._index, alone, metadata.get("assign_to_params_buffers", False))
            self._buffers.update({name: alone._buffers[name] for name in self._buffers})
            self._note_calibration()


def __getattr__(name: str) -> type:
    """Earlier releases' pickles look for their classes here."""
    if name not in ("JoinedHalf", "JoinedLinear"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from fourge import migration  # which imports this module

    found: type = getattr(migration, name)
    return found
