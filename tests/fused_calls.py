"""Shows which of Fourge's operators a model calls."""

import collections
import copy

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import fourge


class _Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = collections.Counter()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation.namespace == "fourge":
            self.counts.update(kind for kind in ("norm", "linear") if kind in operation.name())
        return operation(*args, **(kwargs or {}))


def norms_and_products(model, *args, **kwargs):
    with torch.no_grad(), _Calls() as calls:
        model(*args, **kwargs)
    return calls.counts["norm"], calls.counts["linear"]


def convert_both_ways(model, precision="w4a16", **options):
    """Converts and fuses `model`, and returns its fusion report and a converted, unfused twin."""
    with torch.no_grad():  # norms start as the identity, which would hide a weight left out
        for parameter in model.parameters():
            if parameter.dim() == 1:
                parameter.add_(torch.randn_like(parameter) / 4)
    twin = copy.deepcopy(model)
    fourge.convert(twin, precision=precision, fuse=False)
    return fourge.convert(model, precision=precision, **options).fusion, twin
