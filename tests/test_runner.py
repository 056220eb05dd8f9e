"""Executing notebooks in a batch kernel: what reaches the console, and how failures are reported."""

import nbformat
import pytest

from pneumo_keras import reproduce
from pneumo_keras.studies import find_study, runner

PROGRESS_SOURCE = """
import logging, time
from pneumo_keras import progress
progress.BAR_DELAY_SECONDS = progress.LOG_INTERVAL_SECONDS = progress.REFRESH_INTERVAL_SECONDS = 0
logging.getLogger("pneumo_keras.test").info("status message")
with progress.create_progress_bar("decoding", 3) as bar:
    for _ in range(3):
        bar.update()
"""
NATIVE_LOG_SOURCE = """
import os
_ = os.write(2, b"native message\\n")
"""


def execute_cell(source, staging_directory):
    """Execute `source` as the only cell of a notebook, and return its outputs."""
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source)])
    return runner.execute_notebook(find_study("data-audit"), notebook, {}, staging_directory).cells[-1].outputs


def test_batch_kernel_relays_only_progress(tmp_path, capfd):
    outputs = execute_cell(
        f"{PROGRESS_SOURCE}{NATIVE_LOG_SOURCE}import warnings; warnings.warn('deprecated')", tmp_path
    )

    stderr = capfd.readouterr().err
    assert "status message\n" in stderr
    assert "decoding: 100% 3/3" in stderr
    assert "native message" not in stderr
    assert "deprecated" not in stderr
    assert "status message" not in str(outputs)
    assert "decoding" not in str(outputs)


def test_interactive_kernel_updates_one_output_and_writes_no_stderr():
    message, bar = execute_cell(PROGRESS_SOURCE, staging_directory=None)
    assert message.name == "stdout"
    assert message.text == "status message\n"
    assert "3/3" in bar.data["text/plain"]


@pytest.mark.parametrize(
    ("statement", "expected_pattern"),
    [
        ("raise type('CustomError', (InputError,), {})('invalid value')", r"\Ainvalid value\Z"),
        ("raise type('InputError', (Exception,), {})('bug')", r"(?s)\AInputError: bug.*native message"),
        ("raise OSError(errno.ENOSPC, 'full')", "pneumo cache"),
        ("os._exit(7)", r"(?s)The kernel died.*native message"),
    ],
)
@pytest.mark.slow
def test_error_message_depends_on_exception_class(tmp_path, statement, expected_pattern):
    source = f"import errno, time\nfrom pneumo_keras.messages import InputError{NATIVE_LOG_SOURCE}time.sleep(0.2)\n"
    with pytest.raises(RuntimeError, match=expected_pattern):
        execute_cell(source + statement, tmp_path)


def test_kernel_startup_failure_does_not_stop_other_studies(tmp_path, monkeypatch):
    def fail_to_start(*_):
        raise RuntimeError("Kernel died before replying to kernel_info")

    monkeypatch.setattr(runner, "execute_notebook", fail_to_start)
    outcomes = reproduce("data-audit", "texture-mlp", data="demo", out=tmp_path)
    assert [outcome.summary for outcome in outcomes] == ["FAILED. Kernel died before replying to kernel_info"] * 2
