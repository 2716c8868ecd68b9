"""Mistakes that a user can mend, which end a command with one line and no traceback."""

import contextlib
import logging
from collections.abc import Iterator


class CommandError(Exception):
    pass


@contextlib.contextmanager
def reported(*kinds: type[Exception], context: str = "") -> Iterator[None]:
    """Turns these exceptions into the first line of their message, after `context`."""
    try:
        yield
    except kinds as error:
        reason = str(error).strip().partition("\n")[0]
        raise CommandError(f"{context}: {reason}" if context else reason) from error


@contextlib.contextmanager
def file_errors() -> Iterator[None]:
    """Also silences the frameworks' remarks on a model that is built only to be looked at."""
    logging.disable(logging.WARNING)
    try:
        yield
    except (ValueError, OSError) as error:
        raise CommandError(error) from error
    finally:
        logging.disable(logging.NOTSET)
