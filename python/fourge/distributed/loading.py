"""What `from_pretrained` does with `expert_group`."""

from collections.abc import Mapping
from typing import Any

import torch.distributed as dist

from fourge.distributed.expert_parallel import ExpertParallel
from fourge.distributed.peers import member_group
from fourge.nn import Experts

_MAX_TOKENS = 32768


class ExpertShare:
    """This rank's part of every layer of experts."""

    def __init__(self, group: "dist.ProcessGroup | None", options: Mapping[str, Any] | None) -> None:
        self._options = {"max_tokens": _MAX_TOKENS, **(options or {})}
        if group is None and options is not None:
            raise ValueError("from_pretrained: expert_options is given, but expert_group is not")
        self._group = None if group is None else member_group(group)

    def check(self, path: object, *, has_experts: bool) -> None:
        if self._group is not None and not has_experts:
            raise ValueError(
                f"{path}: has no quantized experts for expert_group to share; see `fourge quantize`"
            )

    def of(self, count: int, name: str) -> range:
        rank, size = (0, 1) if self._group is None else (self._group.rank(), self._group.size())
        if count % size:
            raise ValueError(f"{name!r} has {count} experts, which {size} ranks cannot share equally")
        return range(rank * count // size, (rank + 1) * count // size)

    def joined(self, experts: Experts) -> Experts:
        if self._group is None:
            return experts
        return ExpertParallel.from_experts(experts, group=self._group, **self._options)
