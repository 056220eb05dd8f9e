"""The exception for invalid input, and helpers that format messages."""

import errno
import os
import sys
from collections.abc import Iterable

DISCLAIMER = "For research and teaching, not for diagnosis."
# Set in a batch kernel, to the directory in which its notebook writes the records.
STAGING_DIRECTORY_VARIABLE = "PNEUMO_STAGING_DIRECTORY"
DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class InputError(ValueError):
    """An argument or an input file is invalid. The message names it and says how to correct it."""


def require_at_least[Number: (int, float)](minimum: float, /, **parameter: Number) -> Number:
    """Return the value of the single keyword argument, or raise an `InputError` if it is below `minimum`."""
    [(name, value)] = parameter.items()
    if value < minimum:
        raise InputError(f"{name} must be at least {minimum}, not {value}.")
    return value


def is_disk_full_error(error: BaseException) -> bool:
    """Return whether `error` or its cause is an `OSError` for a full disk, a quota or a file size limit."""
    if isinstance(error, OSError) and error.errno in DISK_FULL_ERRNOS:
        return True
    return error.__cause__ is not None and is_disk_full_error(error.__cause__)


def format_error(error: BaseException) -> str:
    """Return the message of `error`, followed by advice if the disk is full."""
    if is_disk_full_error(error):
        return f"{error}. Free disk space (`pneumo cache` shows the cache size) or set PNEUMO_CACHE, then retry."
    return str(error)


def is_interactive_notebook() -> bool:
    """Return whether this process is a Jupyter kernel other than a batch kernel of `pneumo reproduce`."""
    if "IPython" not in sys.modules or os.environ.get(STAGING_DIRECTORY_VARIABLE):
        return False
    return hasattr(sys.modules["IPython"].get_ipython(), "kernel")


def format_duration(seconds: float) -> str:
    """Return text such as "45 s", "12 min" or "2.5 h"."""
    if seconds < 90:
        return f"{seconds:.0f} s"
    if seconds < 90 * 60:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h"


def format_items(items: Iterable[str], max_items: int = 10) -> str:
    """Return `items` as indented lines to append to a message, truncated after `max_items`."""
    lines = list(items)
    if len(lines) > max_items:
        lines[max_items:] = [f"and {len(lines) - max_items} more"]
    return "".join(f"\n  {line}" for line in lines)
