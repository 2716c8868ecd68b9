"""The --device option."""

from typing import Annotated

import torch
import typer

from fourge.cli.errors import CommandError

DeviceOption = Annotated[
    str | None, typer.Option("--device", help="cpu, cuda or cuda:N.", show_default="a GPU if there is one")
]


def select_device(name: str | None) -> torch.device:
    """Also makes a GPU the current one, for the streams and events that follow."""
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    known = ["cuda", *gpus, "cpu"] if gpus else ["cpu"]
    if name is not None and name not in known:
        raise CommandError(f"device {name!r} is none of this machine's: {', '.join(known)}")
    device = torch.device(name or known[0])
    if device.index is not None:
        torch.cuda.set_device(device)
    return device
