"""Captures calls in a CUDA graph, where kernels follow each other without the host's delays."""

import pytest
import torch


def captured(function):
    """Unlike torch.cuda.graph, this spends no time on collecting garbage."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        graph.capture_begin()
        try:
            result = function()
        finally:
            graph.capture_end()
    torch.cuda.current_stream().wait_stream(stream)
    return graph, result


def check_sees_rewritten_scales(call, w, precision, rounds):
    """`call` gives 64 while the scales of `w` are 1, and must give 128 as soon as they are 2."""

    def alternate():
        results = []
        for byte in (0x38, 0x40) * rounds:
            w.scales.fill_(byte)
            results.append(call())
        return torch.stack(results).view(rounds, 2, -1)

    eager = alternate()
    graph, replayed = captured(alternate)
    graph.replay()
    for result in (eager, replayed):
        extremes = torch.stack([*result[:, 0].aminmax(), *result[:, 1].aminmax()]).tolist()
        assert extremes == pytest.approx([64, 64, 128, 128], rel=0.07 if precision == "w4a8" else 0)
