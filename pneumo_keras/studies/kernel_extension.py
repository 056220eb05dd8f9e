"""The IPython extension that the runner loads in each batch kernel."""

import os
from pathlib import Path
from typing import Any

from pneumo_keras.messages import InputError, format_error, is_disk_full_error
from pneumo_keras.startup import optimize_startup

ERROR_FILE_VARIABLE = "PNEUMO_ERROR_FILE"


def load_ipython_extension(shell: Any) -> None:
    """Optimize the kernel's startup, and report errors that the user can correct to the runner."""
    optimize_startup()
    shell.events.register("post_run_cell", _save_user_error)


def _save_user_error(result: Any) -> None:
    """Write the message of an `InputError` or a full disk to the error file. Jupyter transmits no exception type."""
    error = result.error_in_exec
    error_path = Path(os.environ[ERROR_FILE_VARIABLE])
    error_path.unlink(missing_ok=True)
    if isinstance(error, InputError) or (error is not None and is_disk_full_error(error)):
        error_path.write_text(format_error(error), encoding="utf-8", errors="backslashreplace")
