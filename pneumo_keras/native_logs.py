"""Capture TensorFlow's C++ log, which goes to file descriptor 2, and show it only if a run fails."""

import atexit
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pneumo_keras.messages import InputError, is_interactive_notebook

LOG_LEVEL_VARIABLE = "TF_CPP_MIN_LOG_LEVEL"
MAX_REPORTED_LINES = 20

_log_path: Path | None = None  # set once this process's log is captured


def get_logging_environment() -> dict[str, str]:
    """Return the environment variable that makes TensorFlow log errors, for a process whose log is captured."""
    level = os.environ[LOG_LEVEL_VARIABLE]
    return {LOG_LEVEL_VARIABLE: "2" if level == "3" else level}


def capture_native_log() -> None:
    """Redirect file descriptor 2 to a temporary file, which outlives the process only if it crashes.

    Python's `sys.stderr` is still shown. With `TF_CPP_MIN_LOG_LEVEL=0` nothing is redirected.
    """
    global _log_path
    if _log_path or os.environ[LOG_LEVEL_VARIABLE] == "0":
        return
    if sys.stderr is sys.__stderr__:
        sys.stderr = os.fdopen(os.dup(2), "w", buffering=1, errors="backslashreplace")
    elif not is_interactive_notebook():
        return  # the caller has already redirected standard error
    descriptor, file_name = tempfile.mkstemp(prefix="pneumo-", suffix=".log")
    os.dup2(descriptor, 2)
    os.close(descriptor)
    os.environ.update(get_logging_environment())
    _log_path = Path(file_name)
    atexit.register(_remove_log, _log_path)


def _remove_log(path: Path) -> None:
    with suppress(OSError):  # Windows cannot remove an open file
        path.unlink()


def read_log_tail(path: Path) -> str:
    """Return the last lines of a log file, to append to an error message, or "" if it is empty or unreadable."""
    try:
        log = path.read_text(encoding="utf-8", errors="replace")
    except OSError:
        return ""
    lines = [line for line in log.splitlines() if line.strip()]
    if not lines:
        return ""
    return "\n    ".join(["\nThe error output ends with:", *lines[-MAX_REPORTED_LINES:]])


@contextmanager
def attach_native_log() -> Iterator[None]:
    """Add the tail of the captured log as a note to any exception from the block, except an `InputError`."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        log_tail = read_log_tail(_log_path) if _log_path else ""
        if log_tail:
            error.add_note(f"TensorFlow may have logged the cause.{log_tail}")
        raise
