"""Lists what a call runs on the GPU."""

import torch
from torch.profiler import DeviceType, ProfilerActivity, profile


def launches(function):
    """The names of the kernels and copies of a second call; the first may load code."""
    function()
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        function()
        torch.cuda.synchronize()
    return [event.name for event in profiler.events() if event.device_type == DeviceType.CUDA]
