"""Calling a function in a child process."""

import logging
import os
import signal

import pytest

from pneumo_keras.messages import InputError
from pneumo_keras.studies.processes import SubprocessError, run_in_subprocess


def test_call_returns_result_and_relays_only_log_messages(capfd):
    def read_variable(name):
        import pneumo_keras

        logging.getLogger(pneumo_keras.__name__).info("status message")
        os.write(2, b"native message\n")
        return os.environ[name]

    assert run_in_subprocess(read_variable, "TEST_VARIABLE", environment={"TEST_VARIABLE": "value"}) == "value"
    assert "TEST_VARIABLE" not in os.environ
    assert capfd.readouterr().err == "status message\n"


@pytest.mark.parametrize(
    ("error", "expected_pattern"),
    [
        (InputError("invalid value"), r"\Ainvalid value\Z"),
        (KeyError("name"), r"(?s)\AKeyError: 'name'.*cuDNN failed.*Traceback"),
        (None, r"(?s)\AThe child process died.*cuDNN failed"),
    ],
)
def test_failure_includes_log_tail_unless_input_is_invalid(error, expected_pattern):
    def fail():
        os.write(2, b"cuDNN failed\n")
        if error is None:
            signal.raise_signal(signal.SIGKILL)
        raise error

    with pytest.raises(SubprocessError, match=expected_pattern):
        run_in_subprocess(fail)
