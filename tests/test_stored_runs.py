"""Runs are listed, loaded and exported by id, whichever release stored them."""

import io
import json
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
from tiny import build_classifier, create_tiny_job

from pneumo_keras.bundles.bundle import Bundle
from pneumo_keras.cli import main
from pneumo_keras.data import load_dataset
from pneumo_keras.evaluation import score
from pneumo_keras.messages import InputError
from pneumo_keras.training import fit, load_run

FIXTURES = Path(__file__).with_name("fixtures")
LEGACY_SPLITS = {"0.3.0": ("grouped", 2), "0.5.1": ("official", 1)}  # the second has random validation images


@pytest.fixture
def legacy_run_ids(cold_cache):
    for release in LEGACY_SPLITS:
        shutil.copytree(FIXTURES / release / "runs", cold_cache / "runs", dirs_exist_ok=True)
    return {release: next((FIXTURES / release / "runs").iterdir()).name for release in LEGACY_SPLITS}


@pytest.mark.slow
def test_run_is_listed_loaded_and_exported_by_id(cold_cache, tmp_path, capsys):
    run = fit(replace(create_tiny_job(seed=2, threshold=lambda run: 0.3), name="=50%_net"))
    loaded = load_run(run.id[:8])
    pd.testing.assert_frame_equal(loaded.predictions, run.predictions, check_dtype=False)
    pd.testing.assert_frame_equal(loaded.history, run.history)
    pd.testing.assert_frame_equal(loaded.get_images("train").manifest, run.get_images("train").manifest)

    def list_runs(output_format):
        capsys.readouterr()
        assert main(["runs", "--format", output_format]) == 0
        return capsys.readouterr().out

    [row] = [row for row in json.loads(list_runs("json")) if row["id"] == run.id]
    assert (row["model"], row["split"], row["seed"]) == ("=50%_net", "official", 2)
    assert row["test_accuracy"] == pytest.approx(score(run.predictions.query("subset == 'test'"), "accuracy"))
    assert "'=50%_net" in pd.read_csv(io.StringIO(list_runs("csv"))).model.tolist()
    assert r"=50\%\_net" in list_runs("latex")
    assert f"| {run.id} |" in list_runs("markdown")

    assert main(["export", run.id, "--out", str(tmp_path / "bundle")]) == 0
    bundle = Bundle(tmp_path / "bundle")
    assert (bundle.name, bundle.threshold, bundle.metadata["training"]["seed"]) == ("=50%_net", 0.3, 2)


@pytest.mark.slow
def test_load_run_requires_data_after_images_move(demo, tmp_path):
    directory = shutil.copytree(demo.root, tmp_path / "images")
    run = fit(replace(create_tiny_job(build_classifier, seed=7), dataset=load_dataset(directory)))
    directory = directory.rename(tmp_path / "moved")
    assert len(load_run(run.id).predictions) == len(run.predictions)
    with pytest.raises(InputError, match="--data"):
        load_run(run.id).get_images("test")
    assert load_run(run.id, data=directory).split.test.tolist() == run.split.test.tolist()

    (directory / demo.manifest.path[run.split.test[0]]).unlink()
    with pytest.raises(InputError, match="1 test images"):
        load_run(run.id, data=directory).get_images("test")
    with pytest.raises(InputError, match="seed=7, not 1"):
        load_run(run.id, seed=1)


def test_legacy_runs_are_listed_without_importing_keras(legacy_run_ids):
    script = "import sys; from pneumo_keras.cli import main; main(['runs']); assert 'keras' not in sys.modules"
    table = subprocess.check_output([sys.executable, "-c", script], text=True)
    for release, run_id in legacy_run_ids.items():
        [line] = [line for line in table.splitlines() if run_id in line]
        assert release in line


@pytest.mark.parametrize("release", LEGACY_SPLITS)
@pytest.mark.slow
def test_legacy_run_export_requires_matching_split_and_seed(legacy_run_ids, release, tmp_path, capsys):
    run_id = legacy_run_ids[release]
    split, seed = LEGACY_SPLITS[release]
    assert load_run(run_id).model.count_params() == 237
    assert len(load_run(run_id).history) == 8
    test_rows = load_run(run_id, data="demo", split=split, seed=seed).predictions.query("subset == 'test'")

    command = ["export", run_id, "--out", str(tmp_path / "bundle")]
    assert main(command) == 2
    assert "--data" in capsys.readouterr().err
    assert main([*command, "--data", "demo", "--split", split, "--seed", "0"]) == 2
    assert f"split={split}, seed=0" in capsys.readouterr().err
    assert main([*command, "--data", "demo", "--split", split, "--seed", str(seed), "--threshold", "0.4"]) == 0
    bundle = Bundle(tmp_path / "bundle")
    assert (bundle.threshold, bundle.metadata["scores"]["test"]["images"]) == (0.4, len(test_rows))


@pytest.mark.parametrize("run_id", ["abcdef123456", "*", ""])
def test_load_run_rejects_unknown_id(legacy_run_ids, run_id):
    with pytest.raises(InputError, match="`pneumo runs` lists"):
        load_run(run_id)
