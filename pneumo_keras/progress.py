"""Log messages and progress bars, and their relay from a child process to its parent's console."""

import logging
import os
import shutil
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from pneumo_keras.messages import is_interactive_notebook

# `relay_progress` sets these for a child process.
PROGRESS_FILE_VARIABLE = "PNEUMO_PROGRESS_FILE"
BAR_WIDTH_VARIABLE = "PNEUMO_BAR_WIDTH"

NOTEBOOK_BAR_WIDTH = 140
BAR_DELAY_SECONDS = 2
REFRESH_INTERVAL_SECONDS = 0.2
LOG_INTERVAL_SECONDS = 30  # between the lines of a bar that cannot be redrawn in place

_relayed_bar_lock = threading.Lock()  # held for the one child process that may redraw its bar in place


class _Console:
    """A text stream to standard error, to a notebook's standard output, or to the parent process."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._drawn_bar_width = 0

    def write(self, text: str) -> None:
        if not text:
            return
        text = text.encode(errors="backslashreplace").decode()  # a file name may contain surrogates
        with self._lock:
            if self._drawn_bar_width and not text.startswith(("\r", "\n")):
                text = f"\r{' ' * self._drawn_bar_width}\r{text}"  # erase the bar, which its next update redraws
            last_line = text.rpartition("\n")[2]
            self._drawn_bar_width = len(last_line.rpartition("\r")[2])
            self._emit(text)

    def _emit(self, text: str) -> None:
        if is_interactive_notebook():
            print(text, end="", flush=True)  # Jupyter highlights standard error in red
        elif PROGRESS_FILE_VARIABLE in os.environ:
            with suppress(OSError), Path(os.environ[PROGRESS_FILE_VARIABLE]).open("ab") as file:
                file.write(text.encode())
        else:
            print(text, end="", file=sys.stderr, flush=True)


console = _Console()


class _LineStream:
    """A stream for tqdm that writes each state of a bar to the console as a separate line."""

    def write(self, text: str) -> None:
        if line := text.strip():
            console.write(f"{line}\n")


class _NotebookStream:
    """A stream for tqdm that updates one cell output. Unlike `tqdm.notebook`, it needs no ipywidgets."""

    def __init__(self) -> None:
        self._display_handle: Any = None

    def write(self, text: str) -> None:
        from IPython.display import Pretty, display

        line = text.strip()
        if not line:
            return
        if self._display_handle is None:
            self._display_handle = display(Pretty(line), display_id=True)
        else:
            self._display_handle.update(Pretty(line))


def configure_logging() -> None:
    """Write the records of the `pneumo_keras` logger to the console, from level INFO."""
    logger = logging.getLogger("pneumo_keras")
    logger.addHandler(logging.StreamHandler(console))
    logger.setLevel(logging.INFO)
    logger.propagate = False


def create_progress_bar(description: str, total: int, unit: str = "image", initial: int = 0) -> Any:
    """Return a `tqdm` bar to use as a context manager.

    In a terminal or a notebook, the bar appears after `BAR_DELAY_SECONDS` and updates in place. Elsewhere, it writes
    a line every `LOG_INTERVAL_SECONDS`.
    """
    width: int | None = _get_bar_width()
    interval_seconds = REFRESH_INTERVAL_SECONDS if width else LOG_INTERVAL_SECONDS
    stream: object
    if is_interactive_notebook():
        stream = _NotebookStream()
        width = None  # a cell output wraps, so nothing needs to be truncated
    elif width:
        stream = console
    else:
        stream = _LineStream()
    return _load_bar_class()(
        desc=description,
        total=total,
        unit=unit,
        initial=initial,
        file=stream,
        ncols=width,
        ascii=False,
        position=0,
        delay=BAR_DELAY_SECONDS,
        miniters=1,
        mininterval=interval_seconds,
    )


@cache
def _load_bar_class() -> type:
    from tqdm import tqdm

    class ProgressBar(tqdm):
        monitor_interval = 0  # no monitor thread

    ProgressBar.set_lock(threading.RLock())  # the default lock starts a resource tracker process
    return ProgressBar


def _get_bar_width() -> int:
    """Return the width of a bar in characters, or 0 if the console cannot redraw a line."""
    if is_interactive_notebook():
        return NOTEBOOK_BAR_WIDTH
    if BAR_WIDTH_VARIABLE in os.environ:
        return int(os.environ[BAR_WIDTH_VARIABLE])
    return shutil.get_terminal_size().columns - 1 if sys.stderr.isatty() else 0


@contextmanager
def relay_progress(write: Callable[[str], None] | None = None) -> Iterator[dict[str, str]]:
    """Forward the log messages and progress bars of a child process, but none of its other output.

    The child appends them to a temporary file, which a thread of this process reads until the block ends.

    Args:
        write: Receives the text as complete lines. By default, the text goes to this process's console.

    Yields:
        The environment variables to set in the child process.
    """
    is_finished = threading.Event()

    def forward_text() -> None:
        if text := file.read():
            (write or console.write)(text)

    def poll_file() -> None:
        while not is_finished.wait(REFRESH_INTERVAL_SECONDS):
            forward_text()
        forward_text()

    with ExitStack() as stack:
        bar_width = 0
        if write is None and _relayed_bar_lock.acquire(blocking=False):
            stack.callback(_relayed_bar_lock.release)
            bar_width = _get_bar_width()
        directory = stack.enter_context(tempfile.TemporaryDirectory(prefix="pneumo-"))
        path = Path(directory, "progress.log")
        path.touch()
        file = stack.enter_context(path.open(encoding="utf-8", errors="replace", newline=""))
        thread = threading.Thread(target=poll_file, daemon=True)
        thread.start()
        try:
            yield {PROGRESS_FILE_VARIABLE: str(path), BAR_WIDTH_VARIABLE: str(bar_width)}
        finally:
            is_finished.set()
            thread.join()
