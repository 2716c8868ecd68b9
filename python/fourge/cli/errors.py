"""Mistakes that a user can mend, which end a command with one line and no traceback."""

import contextlib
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
