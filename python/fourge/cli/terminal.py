"""What the commands print with. Names in a checkpoint, and a model's words, are a stranger's text."""

import contextlib
import re
import sys
from collections.abc import Callable, Iterator
from functools import partial

from rich import progress
from rich.console import Console

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def _spelled_out(text: str, is_unsafe: Callable[[str], object]) -> str:
    """Also the characters that the terminal cannot show."""
    spelled = "".join(ascii(char)[1:-1] if is_unsafe(char) else char for char in text)
    encoding = sys.stdout.encoding or "utf-8"
    return spelled.encode(encoding, "backslashreplace").decode(encoding)


def printable(prose: str) -> str:
    """Keeps lines, tabs and the invisible marks that emoji and some scripts need."""
    return _spelled_out(prose.replace("\r\n", "\n"), _CONTROL_CHARACTERS.match)


def one_line(text: object) -> str:
    return _spelled_out(str(text), lambda char: not char.isprintable())


@contextlib.contextmanager
def progress_bar(label: str, total_bytes: int) -> Iterator[Callable[[int], object]]:
    columns = label, progress.BarColumn(), progress.DownloadColumn(), progress.TimeRemainingColumn()
    with progress.Progress(*columns, console=Console(stderr=True)) as bar:
        yield partial(bar.advance, bar.add_task(label, total=total_bytes))
