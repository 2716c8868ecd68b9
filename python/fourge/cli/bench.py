"""`fourge bench`."""

import contextlib
import dataclasses
import itertools
import sys
from pathlib import Path
from typing import Annotated

import torch
import typer

from fourge.bench import report, runner
from fourge.bench.suites import SUITES, LinearSuite
from fourge.bench.timing import Method
from fourge.cli.device import DeviceOption, select_device
from fourge.cli.errors import CommandError, reported

CPU_TURN_SECONDS = 0.1  # a call takes milliseconds, and the threads must first wake from the pause
SUSTAINED_SECONDS = 2.0


def _items(text: str) -> list[str]:
    return text.replace(",", " ").split()


def _sizes(option: str, text: str, multiple: int = 1) -> list[int]:
    for item in _items(text):
        if not item.isdecimal() or int(item) == 0 or int(item) % multiple:
            rule = "whole number" if multiple == 1 else f"multiple of {multiple}"
            raise CommandError(f"{option} is {item!r}, but must be a positive {rule}")
    return [int(item) for item in _items(text)]


def _resized(suite: LinearSuite, n: str, k: str, m: str) -> LinearSuite:
    rows, columns = _sizes("-n", n), _sizes("-k", k, multiple=16)
    if bool(rows) != bool(columns):
        raise CommandError("-n and -k describe a weight together, so give both")
    shapes = list(itertools.product(rows, columns))
    return dataclasses.replace(suite, shapes=shapes or suite.shapes, tokens=_sizes("-m", m) or suite.tokens)


def _adapted(
    method: Method, device: torch.device, eager: bool, sustained: bool, prequantized: bool, rounds: int | None
) -> Method:
    if device.type == "cpu":
        method = dataclasses.replace(method, graph=False, turn_seconds=CPU_TURN_SECONDS)
    if sustained:
        method = dataclasses.replace(method, rounds=1, turn_seconds=SUSTAINED_SECONDS)
    return dataclasses.replace(
        method,
        graph=method.graph and not eager,
        prequantized=method.prequantized or prequantized,
        rounds=rounds or method.rounds,
    )


def bench(
    suite_name: Annotated[
        str, typer.Argument(metavar="[SUITE]", help=f"One of {', '.join(SUITES)}.")
    ] = "quick",
    n: Annotated[str, typer.Option("-n", help="Your own output widths, with commas between.")] = "",
    k: Annotated[str, typer.Option("-k", help="Your own input widths.")] = "",
    m: Annotated[str, typer.Option("-m", help="Your own token counts.")] = "",
    names: Annotated[str, typer.Option("--contenders", "-c", help="Who runs, such as 'w4a8,cublas*'.")] = "",
    config: Annotated[str, typer.Option(help="Kernels to force; 'auto' is the library's choice.")] = "",
    eager: Annotated[
        bool, typer.Option("--eager", help="Time calls from Python, not graph replays.")
    ] = False,
    sustained: Annotated[
        bool, typer.Option("--sustained", help="Run each contender for two seconds.")
    ] = False,
    prequantized: Annotated[
        bool, typer.Option("--prequantized", help="Quantize activations before the clock starts.")
    ] = False,
    rounds: Annotated[
        int | None, typer.Option(min=1, help="Turns for each contender.", show_default="3")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")] = False,
    save: Annotated[Path | None, typer.Option(help="Also write JSON to this file.")] = None,
    device_name: DeviceOption = None,
) -> None:
    """Time Fourge beside the peers that are installed, checking every result."""
    if suite_name not in SUITES:
        raise CommandError(f"suite {suite_name!r} is none of {', '.join(SUITES)}")
    device = select_device(device_name)
    method = _adapted(SUITES[suite_name].method, device, eager, sustained, prequantized, rounds)
    suite = dataclasses.replace(_resized(SUITES[suite_name], n, k, m), method=method)
    with reported(ValueError):
        contenders = suite.contenders(device, _items(names), _items(config))
    setting = report.describe(suite_name, device, method)

    with contextlib.ExitStack() as files:
        reports: list[report.Report] = []
        if save:
            with reported(OSError, context="cannot save"):
                reports.append(report.JsonReport(setting, files.enter_context(save.open("w"))))
        reports.append((report.JsonReport if as_json else report.TableReport)(setting, sys.stdout))
        rows = []
        for row in runner.run(suite.cases(device), contenders, device, method):
            rows.append(row)
            for output in reports:
                output.add(row)
        for output in reports:
            output.finish(report.speedups(rows, contenders))
    if not runner.passed(rows, contenders):
        raise CommandError("one of Fourge's own results is wrong or missing")
