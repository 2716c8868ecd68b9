"""The shapes that are measured, by which method, and against whom."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

import torch

import fourge
from fourge.bench.linear_cases import LinearCase, linear_cases
from fourge.bench.linear_contenders import PEERS, PRECISIONS, ours
from fourge.bench.runner import Contender
from fourge.bench.timing import Method

_PLAIN = (*PRECISIONS, "torch-fp32", "torch-bf16", "cublas-bf16", "cublas-fp8", "humming-w4a16")


def _matching(kind: str, patterns: Sequence[str], names: Sequence[str]) -> list[str]:
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in names):
            raise ValueError(f"{kind} {pattern!r} is none of this device's: {', '.join(names)}")
    return [name for name in names if any(fnmatchcase(name, pattern) for pattern in patterns)]


def _kernels(device: torch.device, configs: Sequence[str]) -> list[str]:
    """A config may end in ":N", which forces the number of splits of K."""
    names = ["auto", *fourge.linear_configs(device)]
    return [
        name + colon + splits
        for pattern, colon, splits in (config.partition(":") for config in dict.fromkeys(configs))
        for name in _matching("config", [pattern], names)
    ]


@dataclass(frozen=True)
class LinearSuite:
    shapes: Sequence[tuple[int, int]]
    """(N, K) of each weight."""
    tokens: Sequence[int]
    gelu: bool = False
    """Adds a bias and tanh GELU."""
    method: Method = field(default_factory=Method)
    default_contenders: Sequence[str] = _PLAIN

    def cases(self, device: torch.device) -> Iterator[LinearCase]:
        return linear_cases(self.shapes, self.tokens, self.gelu, device, self.method)

    def contenders(
        self, device: torch.device, names: Sequence[str] = (), configs: Sequence[str] = ()
    ) -> list[Contender[LinearCase]]:
        """Names and configs may hold wildcards. Each precision enters once for each config."""
        peers = PEERS[device.type]
        known = [*PRECISIONS, *(peer.name for peer in peers)]
        chosen = _matching("contender", names, known) or self.default_contenders
        kernels = _kernels(device, configs or ["auto"])
        return [
            ours(precision, None if kernel == "auto" else kernel)
            for precision in PRECISIONS
            if precision in chosen
            for kernel in kernels
        ] + [peer for peer in peers if peer.name in chosen]


SUITES = {
    "quick": LinearSuite([(12288, 3072)], [1, 16, 256]),
    "dense": LinearSuite(
        [(12288, 3072), (3072, 12288), (4096, 4096), (28672, 4096), (8192, 28672)],
        [1, 16, 64, 128, 256, 1024, 4096],
    ),
    "gelu-up": LinearSuite(
        [(12288, 3072)], [4096], gelu=True, default_contenders=(*_PLAIN, "cublaslt-gelu", "compiled-bf16")
    ),
    # The shapes and the method of TensorBridge (USENIX ATC 2026), to compare with its published times.
    "tensorbridge": LinearSuite(
        [
            (6144, 4096),
            (24576, 4096),
            (4096, 12288),
            (10240, 8192),
            (57344, 8192),
            (8192, 28672),
            (36864, 7168),
            (7168, 18432),
            (4096, 7168),
            (7168, 2048),
        ],
        [16, 128, 512, 4096],
        method=Method(calls_per_graph=40, pause_seconds=0, rotate_bytes=0, prequantized=True),
        default_contenders=("w4a8", "cublas-bf16", "torch-bf16"),
    ),
}
