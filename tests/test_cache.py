"""The cache directory, and the commands that fill and clear it."""

import os
from pathlib import Path

import pytest
from tiny import create_frozen_job

from pneumo_keras import export
from pneumo_keras.cli import main
from pneumo_keras.storage import cache
from pneumo_keras.training import fit

KEY = "0123456789abcdef01234567"


def list_file_names(directory):
    return {path.relative_to(directory).as_posix() for path in directory.rglob("*") if path.is_file()}


def test_clear_keeps_user_files_and_by_default_runs(cold_cache, capsys):
    user_files = {f"runs/{KEY}/notes.txt"}
    for section in cache.CACHE_SECTIONS:
        user_files |= {f"{section}/NORMAL/a.png", f"{section}/v1/b.npy", f"{section}/{KEY}.png"}
    run_files = {f"runs/{KEY}/model.keras", f"runs/{KEY}/bundle-{KEY}/README.md", f"runs/small-cnn.{KEY}.json"}
    other_files = {f"images/{KEY}.npy", f"images/.draft-{KEY}.npy", f"archives/{KEY}/NORMAL/a.png", f"plans/{KEY}.json"}
    for name in user_files | run_files | other_files:
        (cold_cache / name).parent.mkdir(parents=True, exist_ok=True)
        (cold_cache / name).write_bytes(bytes(100_000))

    assert main(["cache"]) == 0
    assert " 0.3 MB  trained models" in capsys.readouterr().out
    assert main(["cache", "--clear", "unknown"]) == 2
    assert main(["cache", "--clear"]) == 0
    assert list_file_names(cold_cache) == user_files | run_files
    assert main(["cache", "--clear", "all"]) == 0
    assert list_file_names(cold_cache) == user_files


@pytest.mark.slow
def test_read_only_cache_is_reused_and_new_entries_go_to_user_cache(cold_cache, tmp_path, monkeypatch):
    shared_run = fit(create_frozen_job())
    shared_files = list_file_names(cold_cache)
    user_cache = tmp_path / "user-cache"
    original_access = os.access

    def mock_access(path, mode):  # chmod has no effect if the tests run as root
        return not Path(path).is_relative_to(cold_cache) and original_access(path, mode)

    monkeypatch.setattr(cache, "user_cache_path", lambda _: user_cache)
    monkeypatch.setattr(os, "access", mock_access)
    reused_run = fit(create_frozen_job())
    new_run = fit(create_frozen_job(epochs=2))
    assert reused_run.directory == shared_run.directory
    assert new_run.directory.is_relative_to(user_cache)
    assert reused_run.heat_maps(reused_run.get_images("validation")).any()
    assert export(reused_run, tmp_path / "bundle").is_dir()
    assert list_file_names(cold_cache) == shared_files
    assert not (user_cache / "features").exists()


def test_fetch_reports_failed_downloads(no_hub, capsys):
    assert main(["fetch", "--data", "demo"]) == 1
    output = capsys.readouterr().out
    assert "images: ready" in output
    assert output.count("could not be downloaded") == 5
