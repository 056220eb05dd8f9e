"""Call a function in a new process, which releases its GPU memory on exit and can crash without harming the caller."""

import faulthandler
import os
import tempfile
import traceback
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

# Unlike `concurrent.futures`, loky does not import the caller's script again, so that needs no `__main__` guard.
from joblib.externals.loky import BrokenProcessPool, ProcessPoolExecutor

from pneumo_keras.messages import InputError, format_error
from pneumo_keras.native_logs import get_logging_environment, read_log_tail
from pneumo_keras.progress import relay_progress
from pneumo_keras.startup import optimize_startup

IDLE_TIMEOUT_SECONDS = 10  # after which a child exits even if its parent was killed


class SubprocessError(RuntimeError):
    """A child process raised an exception or terminated unexpectedly."""


def run_in_subprocess(
    function: Callable[..., Any],
    *arguments: Any,
    environment: Mapping[str, str] | None = None,
    write_progress: Callable[[str], None] | None = None,
) -> Any:
    """Return `function(*arguments)`, computed in a child process.

    Args:
        function: The function to call. It, its arguments and its result must be picklable.
        *arguments: The positional arguments of `function`.
        environment: Additional environment variables for the child.
        write_progress: Receives the child's log messages and progress bars, instead of this process's console.

    Raises:
        SubprocessError: If the call fails. Except after an `InputError`, the message ends with the child's output.
    """
    with tempfile.TemporaryDirectory() as directory, relay_progress(write_progress) as progress_environment:
        log_path = Path(directory, "output.log")
        child_environment = {**get_logging_environment(), **progress_environment, **(environment or {})}
        executor = ProcessPoolExecutor(max_workers=1, timeout=IDLE_TIMEOUT_SECONDS, env=child_environment)
        future = executor.submit(_run_with_log, function, arguments, log_path)
        try:
            return future.result()
        except BrokenProcessPool as error:
            message = "The child process died: it crashed, was killed, or ran out of memory."
            raise SubprocessError(message + read_log_tail(log_path)) from error
        finally:
            executor.shutdown(kill_workers=not future.done())


def _run_with_log(function: Callable[..., Any], arguments: Sequence[Any], log_path: Path) -> Any:
    """Call `function` in the child, with standard output and standard error redirected to `log_path`."""
    optimize_startup()
    faulthandler.disable()  # its stack dump would push the cause of a crash out of the log's tail
    with log_path.open("ab") as log_file:
        os.dup2(log_file.fileno(), 1)
        os.dup2(log_file.fileno(), 2)
    # Exceptions are converted, because unpickling the original could import TensorFlow in the parent.
    try:
        return function(*arguments)
    except InputError as error:
        raise SubprocessError(format_error(error)) from None
    except Exception as error:
        traceback.print_exc()
        raise SubprocessError(f"{type(error).__name__}: {format_error(error)}{read_log_tail(log_path)}") from None
