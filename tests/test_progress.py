"""Log messages and progress bars on a terminal and in a log file."""

import logging
import sys

import pytest

from pneumo_keras import progress
from pneumo_keras.progress import BAR_WIDTH_VARIABLE, create_progress_bar, relay_progress


@pytest.fixture(autouse=True)
def disable_bar_delay(monkeypatch):
    monkeypatch.setattr(progress, "BAR_DELAY_SECONDS", 0)
    monkeypatch.setattr(progress, "REFRESH_INTERVAL_SECONDS", 0.001)


def test_redirected_bar_writes_only_first_and_last_line(capsys):
    with create_progress_bar("decoding", 1000) as bar:
        for _ in range(1000):
            bar.update()
    stderr = capsys.readouterr().err
    assert "\r" not in stderr
    assert [line.split()[2] for line in stderr.splitlines()] == ["0/1000", "1000/1000"]


def test_terminal_bar_is_redrawn_in_place_and_erased_before_message(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    with create_progress_bar("decoding", 2) as bar:
        logging.getLogger("pneumo_keras.test").warning("warning message")
        bar.update(2)
    first_line, second_line, remainder = capsys.readouterr().err.split("\n")
    assert first_line.startswith("\rdecoding:")
    assert first_line.endswith("  \rwarning message")
    assert "2/2" in second_line
    assert not remainder


def test_only_one_concurrent_child_redraws_its_bar(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    with relay_progress() as first_environment, relay_progress() as second_environment:
        assert int(first_environment[BAR_WIDTH_VARIABLE]) > 0
        assert int(second_environment[BAR_WIDTH_VARIABLE]) == 0
    with relay_progress() as next_environment:
        assert int(next_environment[BAR_WIDTH_VARIABLE]) > 0
