"""What `quantize` and `inspect` print with. Names in a checkpoint are a stranger's text."""

import contextlib
import logging
import sys
from collections.abc import Callable, Iterator
from functools import partial

from rich import progress
from rich.console import Console

from fourge.cli.errors import CommandError


def one_line(text: object) -> str:
    """Spells out what a terminal would obey or cannot show."""
    spelled = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text))
    encoding = sys.stdout.encoding or "utf-8"
    return spelled.encode(encoding, "backslashreplace").decode(encoding)


@contextlib.contextmanager
def file_errors() -> Iterator[None]:
    """Also silences the frameworks' remarks on a model that is built only to be looked at."""
    logging.disable(logging.WARNING)
    try:
        yield
    except (ValueError, OSError) as error:
        raise CommandError(one_line(error)) from error
    finally:
        logging.disable(logging.NOTSET)


@contextlib.contextmanager
def progress_bar(label: str, total_bytes: int) -> Iterator[Callable[[int], object]]:
    columns = label, progress.BarColumn(), progress.DownloadColumn(), progress.TimeRemainingColumn()
    with progress.Progress(*columns, console=Console(stderr=True)) as bar:
        yield partial(bar.advance, bar.add_task(label, total=total_bytes))
