"""Runs the `fourge` command in this process."""

import sys
from typing import NamedTuple
from unittest import mock

import pytest

from fourge.cli import main


class Finished(NamedTuple):
    status: int | str
    """0, or the line that Python prints before it exits with 1."""
    out: str
    err: str


def run_fourge(capsys, *arguments):
    capsys.readouterr()
    with mock.patch.object(sys, "argv", ["fourge", *map(str, arguments)]), pytest.raises(SystemExit) as stop:
        main()
    return Finished(stop.value.code, *capsys.readouterr())
