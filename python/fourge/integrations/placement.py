"""Decides on which device each part of a model lies. Each part also runs there: nothing is offloaded."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from fourge.checkpoints.entry import Device
from fourge.integrations.stand_in import StandIn

DeviceMap = Mapping[str, Device] | Device
_STRATEGIES = ("auto", "balanced", "balanced_low_0", "sequential")
# accelerate counts 4 bits a weight, without the scales.
_USABLE_SHARE = 4 / 4.5


def _device(given: Device) -> torch.device:
    if given == "disk":
        raise ValueError("device_map puts a module on the disk, but each must lie on a GPU or the CPU")
    try:
        device = torch.device("cuda", given) if isinstance(given, int) else torch.device(given)
    except (RuntimeError, TypeError):
        device = None
    if device == torch.device("cpu"):
        return torch.device("cpu")
    if device is None or device.type != "cuda" or (device.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"the device is {given!r}, but must be the CPU or one of this machine's GPUs")
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)


def _is_four_bit(stand_in: StandIn) -> bool:
    return all(span.entry.is_fp4 for span in stand_in.spans)


def _inferred(model: nn.Module, strategy: str, max_memory: Mapping[Any, Any] | None) -> Mapping[str, Device]:
    import accelerate.utils as accelerate  # type: ignore[import-untyped]

    sizes = {
        name: accelerate.CustomDtype.INT4 if _is_four_bit(weight) else accelerate.CustomDtype.FP8
        for name, weight in model.named_parameters(remove_duplicate=False)
        if isinstance(weight, StandIn)
    }
    options = {
        "no_split_module_classes": list(getattr(model, "_no_split_modules", None) or ()),
        "special_dtypes": sizes,
    }
    given = accelerate.get_max_memory(None if max_memory is None else dict(max_memory))
    limits = {device: int(limit * _USABLE_SHARE) for device, limit in given.items()}
    if strategy != "sequential":
        low_zero = strategy == "balanced_low_0"
        limits = accelerate.get_balanced_memory(model, limits, low_zero=low_zero, **options)
    found: Mapping[str, Device] = accelerate.infer_auto_device_map(model, limits, **options)
    if "disk" in found.values():
        raise ValueError(f"the model does not fit into the memory of the devices, which is {given} bytes")
    return found


def _send_inputs(device: torch.device, module: nn.Module, *inputs: Any) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.to(device), inputs)


def _send_result(device: torch.device, module: nn.Module, inputs: Any, result: Any) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.to(device), result)


class Placement:
    def __init__(
        self, device: Device | None, device_map: DeviceMap | None, max_memory: Mapping[Any, Any] | None
    ) -> None:
        if device is not None and device_map is not None:
            raise ValueError("from_pretrained: device and device_map are both given, but only one may be")
        given = device_map if device is None else device
        if given is None:
            given = "cuda" if torch.cuda.is_available() else "cpu"
        self._strategy = str(given) if device is None and given in _STRATEGIES else None
        self._max_memory = max_memory
        parts = {} if self._strategy else given if isinstance(given, Mapping) else {"": given}
        self.devices = {name: _device(place) for name, place in parts.items()}

    def plan(self, model: nn.Module) -> None:
        """Settles the devices of a model whose quantized weights are still stand-ins."""
        if self._strategy:
            found = _inferred(model, self._strategy, self._max_memory)
            self.devices = {name: _device(place) for name, place in found.items()}
        parts = dict(model.named_modules(remove_duplicate=False)) | model.state_dict(keep_vars=True)
        if unknown := self.devices.keys() - parts.keys() - dict(model.named_buffers()).keys():
            raise ValueError(f"device_map names {min(unknown)!r}, which the model does not have")
        for name, _ in model.named_parameters():
            self.device_of(name)

    def _covering(self, name: str) -> torch.device | None:
        while name and name not in self.devices:
            name = name.rpartition(".")[0]
        return self.devices.get(name)

    def device_of(self, name: str) -> torch.device:
        if (device := self._covering(name)) is None:
            raise ValueError(f"device_map has no device for {name!r}")
        return device

    def move(self, model: nn.Module) -> None:
        """Moves the tensors that are not yet in their place."""
        main, *others = dict.fromkeys(self.devices.values())
        if not others:
            model.to(main)
            return
        placed: dict[tuple[int, torch.device], tuple[Tensor, Tensor]] = {}
        for name, module in model.named_modules():
            for table in (module._parameters, module._buffers):
                for key, tensor in table.items():
                    device = self._covering(f"{name}.{key}".lstrip(".")) or main
                    if tensor is not None and tensor.device != device:
                        # Tied weights stay tied on one device, and are copied to another.
                        if (id(tensor), device) not in placed:
                            moved = tensor.detach().to(device)
                            is_parameter = isinstance(tensor, nn.Parameter)
                            moved = nn.Parameter(moved, tensor.requires_grad) if is_parameter else moved
                            placed[id(tensor), device] = tensor, moved
                        table[key] = placed[id(tensor), device][1]

    def connect(self, model: nn.Module) -> None:
        """Makes each part of a model that spans several devices fetch its inputs."""
        if len(set(self.devices.values())) == 1:
            return
        fetching = set()
        for name, module in model.named_modules():
            # Nothing calls a list of layers, so its children fetch for it.
            parent = name.rpartition(".")[0]
            is_split = not parent or any(part.startswith(f"{parent}.") for part in self.devices)
            is_listed = isinstance(model.get_submodule(parent), nn.ModuleList) and parent in fetching
            if (is_split or is_listed) and (device := self._covering(name)):
                fetching.add(name)
                module.register_forward_pre_hook(functools.partial(_send_inputs, device), with_kwargs=True)
        model.register_forward_hook(functools.partial(_send_result, next(model.parameters()).device))
        # Tells transformers' pipelines and diffusers not to move the model.
        model.hf_device_map = {name: str(device) for name, device in self.devices.items()}  # type: ignore[assignment]
