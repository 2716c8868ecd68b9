"""What `convert` did to a model."""

import itertools
from dataclasses import dataclass, field
from typing import Any

from torch import nn

_NAMES_SHOWN = 3


def weight_bytes(model: nn.Module) -> int:
    """Of all parameters and buffers, counting shared ones once."""
    return sum(tensor.nbytes for tensor in itertools.chain(model.parameters(), model.buffers()))


def _size(count: int) -> str:
    unit, name = (1e9, "GB") if count >= 1e9 else (1e6, "MB") if count >= 1e6 else (1e3, "kB")
    return f"{count / unit:.1f} {name}"


def _abridged(names: list[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")


def _by_reason(verb: str, reasons: dict[str, str]) -> list[str]:
    return [
        f"{verb} {_abridged([name for name in reasons if reasons[name] == reason])}: {reason}"
        for reason in dict.fromkeys(reasons.values())
    ]


class _Report:
    def __setstate__(self, state: dict[str, Any]) -> None:
        from fourge.migration import add_new_fields  # which imports this module

        vars(self).update(state)
        add_new_fields(self)


@dataclass
class FusionReport(_Report):
    fused: dict[str, str | None] = field(default_factory=dict)
    """Each fused MLP, and the norm that is fused with it, if one is."""
    unfused: dict[str, str] = field(default_factory=dict)
    """Why each of the other MLPs keeps its own forward pass."""
    joined: list[str] = field(default_factory=list)
    """The attention modules whose Q, K and V projections are one product."""
    routers: list[str] = field(default_factory=list)
    """The routers that choose their experts with `fourge.route`."""
    own_routers: dict[str, str] = field(default_factory=dict)
    """Why each of the other routers of quantized experts keeps its own forward pass."""

    def lines(self) -> list[str]:
        count, norms = len(self.fused), sum(norm is not None for norm in self.fused.values())
        names = _abridged([name or "the model itself" for name in self.fused])
        heading = f"Fused {count} MLP{'s' * (count > 1)}, {norms} with the norm before: {names}"
        joined = f"Joined Q, K and V in {_abridged([name or 'the model itself' for name in self.joined])}"
        routers = (
            f"Fused {len(self.routers)} router{'s' * (len(self.routers) > 1)}: {_abridged(self.routers)}"
        )
        return [
            *[heading] * (count > 0),
            *[routers] * bool(self.routers),
            *_by_reason("Did not fuse", self.unfused | self.own_routers),
            *[joined] * bool(self.joined),
        ]

    def __str__(self) -> str:
        return "\n".join(self.lines()) or "Found no MLP to fuse"


@dataclass
class ConversionReport(_Report):
    format: str
    precision: str
    converted: list[str] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    """Why each of the other linear layers stayed as it was."""
    experts: list[str] = field(default_factory=list)
    """The replaced modules that hold experts as stacks."""
    skipped_experts: dict[str, str] = field(default_factory=dict)
    """Why each of the other such modules stayed as it was."""
    fusion: FusionReport = field(default_factory=FusionReport)
    bytes_before: int = 0
    bytes_after: int = 0

    @property
    def bytes_saved(self) -> int:
        return self.bytes_before - self.bytes_after

    def memory_summary(self) -> str:
        after, before, saved = map(_size, (self.bytes_after, self.bytes_before, self.bytes_saved))
        return f"Weight memory: {after}, from {before} ({saved} saved)"

    def __str__(self) -> str:
        lines = self._lines("linear layers", self.converted, self.skipped)
        if self.experts or self.skipped_experts:
            lines += self._lines("sets of experts", self.experts, self.skipped_experts)
        return "\n".join([*lines, *self.fusion.lines(), self.memory_summary()])

    def _lines(self, kind: str, converted: list[str], skipped: dict[str, str]) -> list[str]:
        total = len(converted) + len(skipped)
        heading = f"Converted {len(converted)} of {total} {kind} to {self.format}, in {self.precision}"
        return [
            f"{heading}: {_abridged(converted)}" if converted else heading,
            *_by_reason("Skipped", skipped),
        ]
