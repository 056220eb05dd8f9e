"""Recovery from killed processes and full disks, and concurrent use of one cache. See also test_trainer.py."""

import resource
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from tiny import create_frozen_job, create_tiny_job

from pneumo_keras.cli import main
from pneumo_keras.data import load_dataset, read_image
from pneumo_keras.paths import PROJECT_DIRECTORY
from pneumo_keras.training import fit

KILL_HOOK_TEMPLATE = """
import itertools, os, pkgutil, signal

owner = pkgutil.resolve_name({owner_name!r})
original_function = getattr(owner, {function_name!r})
call_counter = itertools.count()

def call_or_kill(*args, **kwargs):
    if next(call_counter) == {call_index}:
        os.kill(os.getpid(), signal.SIGKILL)
    return original_function(*args, **kwargs)

setattr(owner, {function_name!r}, call_or_kill)
"""
CLI_SCRIPT = "import sys; from pneumo_keras.cli import main; main(sys.argv[1:])"
FIT_SCRIPT = "import tiny; from pneumo_keras.training import fit; fit(tiny.create_frozen_job())"


def start_script(script, *arguments):
    command = [sys.executable, "-c", script, *arguments]
    return subprocess.Popen(command, cwd=Path(__file__).parent, stderr=subprocess.PIPE, text=True)


def run_until_killed(script, *arguments, kill_in, call_index=0):
    """Run `script` in a process that sends itself SIGKILL on call `call_index` of the function named `kill_in`."""
    owner_name, _, function_name = kill_in.rpartition(".")
    kill_hook = KILL_HOOK_TEMPLATE.format(owner_name=owner_name, function_name=function_name, call_index=call_index)
    with start_script(kill_hook + script, *arguments) as process:
        _, stderr = process.communicate()
    assert process.returncode == -signal.SIGKILL, stderr


def read_directory_contents(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@contextmanager
def limit_file_size(max_bytes):
    """Simulate a full disk: the operating system fails each write that would extend a file beyond `max_bytes`."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, hard_limit))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))


@pytest.mark.slow
def test_pixel_cache_recovers_from_sigkill_during_decoding(cold_cache):
    command = ["audit", "--data", "demo"]
    run_until_killed(CLI_SCRIPT, *command, kill_in="pneumo_keras.data.dataset.read_image", call_index=300)
    [staging_path] = cold_cache.glob("images/.draft-*")
    assert staging_path.stat().st_size > 0

    dataset = load_dataset("demo")
    np.testing.assert_array_equal(dataset.pixels(), [read_image(path, 224) for path in dataset.paths])
    assert not list(cold_cache.glob("images/.draft-*"))


@pytest.mark.slow
def test_concurrent_processes_complete_partial_feature_cache_and_train_once(tmp_path, monkeypatch):
    expected = fit(create_frozen_job())
    monkeypatch.setenv("PNEUMO_CACHE", str(tmp_path))
    run_until_killed(FIT_SCRIPT, kill_in="pneumo_keras.training.backbones.views.repeat_channels", call_index=9)
    partial_size, complete_size = sorted(path.stat().st_size for path in tmp_path.glob("features/*.npy"))
    assert 0 < partial_size < complete_size

    processes = [start_script(FIT_SCRIPT) for _ in range(2)]
    stderr = "".join(process.communicate()[1] for process in processes)
    assert [process.returncode for process in processes] == [0, 0], stderr
    assert stderr.count("seed 0: training") == 1
    assert stderr.count("seed 0: reusing") == 1

    actual = fit(create_frozen_job())
    assert actual.directory != expected.directory
    np.testing.assert_allclose(actual.predictions.probability, expected.predictions.probability, atol=1e-6)


@pytest.mark.slow
def test_sigkill_during_rendering_preserves_existing_reports(tmp_path):
    report_directories = [
        shutil.copytree(PROJECT_DIRECTORY / "reports" / study, tmp_path / study)
        for study in ("data-audit", "texture-mlp")
    ]
    expected_contents = [read_directory_contents(directory) for directory in report_directories]
    command = ["reproduce", "data-audit", "--data", "demo", "--out", str(tmp_path)]
    run_until_killed(CLI_SCRIPT, *command, kill_in="pneumo_keras.reporting.render:Section.to_html")
    assert (tmp_path / ".unfinished-data-audit/findings.csv").exists()

    assert main(command) == 0
    assert [read_directory_contents(directory) for directory in report_directories] == expected_contents
    assert (tmp_path / "demo/data-audit/report.html").exists()
    assert not list(tmp_path.glob(".unfinished-*"))


def test_full_disk_error_names_cache_command_and_leaves_no_partial_file(demo, cold_cache, capsys):
    command = ["audit", "--data", str(demo.root)]
    with limit_file_size(1_000_000):
        assert main(command) == 2
    assert "pneumo cache" in capsys.readouterr().err
    assert not list(cold_cache.rglob("*.npy"))
    assert main(command) == 0


def test_full_disk_preserves_existing_predictions_file(demo, tmp_path):
    previous_content = "image,probability,prediction,note\nprevious.png,0.9,1,\n"
    output_path = tmp_path / "table.csv"
    output_path.write_text(previous_content)
    with limit_file_size(2000):
        assert main(["predict", *map(str, demo.paths[:40]), "--out", str(output_path)]) == 2
    assert [path.read_text() for path in tmp_path.iterdir()] == [previous_content]


@pytest.mark.slow
def test_run_resumes_from_checkpoint_after_model_save_fails(cold_cache, capsys):
    job = create_tiny_job(epochs=2)
    job.dataset.pixels(16)
    with limit_file_size(25_000), pytest.raises(OSError, match="File too large"):  # a checkpoint fits, a model does not
        fit(job)
    assert len(fit(job).history) == 2
    assert "resuming after epoch 2" in capsys.readouterr().err
