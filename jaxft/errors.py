"""The errors that end a command with a message rather than a traceback."""

import difflib
import errno
import os
from collections.abc import Iterable


class UserError(Exception):
    """Names the key, file or line, the value and the fix. Commands print it and exit 2."""


class Interrupted(KeyboardInterrupt):
    """A signal ended training. Commands exit with 128 plus its number, as a shell would."""

    def __init__(self, signal: int) -> None:
        self.signal = signal


def is_out_of_memory(error: Exception) -> bool:
    """JAX has no class for it, and TensorStore uses the same words for a full disk."""
    return "RESOURCE_EXHAUSTED" in str(error) and not disk_problem(error)


def disk_problem(error: BaseException) -> str | None:
    """The cause and the fix, if a full or read-only disk is behind `error`. Libraries wrap or quote it."""
    room, access = "Free some space there", "Change its permissions"
    fixes = {errno.ENOSPC: room, errno.EDQUOT: room, errno.EROFS: "Mount it writable", errno.EACCES: access}
    words = {os.strerror(code): fix for code, fix in fixes.items()} | {"database or disk is full": room}
    for cause, fix in words.items():
        if cause in str(error):
            return f"{cause}. {fix}, or use another place"
    return disk_problem(error.__cause__) if error.__cause__ else None


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known word, or else lists them all."""
    choices = sorted(known)
    nearest = difflib.get_close_matches(word, choices, n=1)
    return f"Did you mean {nearest[0]}?" if nearest else f"Choose from: {', '.join(choices)}."
