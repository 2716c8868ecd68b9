"""Mixtures of experts that are spread over the ranks of a process group. See docs/ranks.md."""

from fourge.distributed.expert_parallel import ExpertParallel

__all__ = ["ExpertParallel"]
