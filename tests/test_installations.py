"""The package in other environments: installed from a wheel, on JAX without TensorFlow, and offline."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from pneumo_keras.evaluation import score_groups
from pneumo_keras.paths import PROJECT_DIRECTORY, REFERENCE_REPORTS_DIRECTORY
from pneumo_keras.storage.csv_io import read_csv
from pneumo_keras.studies.discovery import list_studies
from pneumo_keras.training.backbones.weights import CHECKPOINTS

JAX_DIRECTORY = Path(sys.prefix, "jax")  # outside site-packages, from which TensorFlow would import it at every start

WHEEL_SCRIPT = """
import shutil
import sys
from pneumo_keras import predict, report, reproduce
from pneumo_keras.cli import main
from pneumo_keras.paths import PROJECT_DIRECTORY, REFERENCE_REPORTS_DIRECTORY
from pneumo_keras.studies import Results

assert main(["notebooks", "lessons"]) == 0
assert predict(sys.argv[1], score_all=True).probability.notna().all()
assert reproduce("data-audit", data="demo")[0].report
shutil.copytree(REFERENCE_REPORTS_DIRECTORY, "records")
assert "not reproduced" in report("small-cnn", out="records")[0].summary
print(PROJECT_DIRECTORY, *Results().predictions.model.unique())
"""

JAX_SCRIPT = """
import importlib.util
from dataclasses import replace
from pneumo_keras.data import load_dataset
from pneumo_keras.studies import find_study
from pneumo_keras.training import fit
from pneumo_keras.training.training_model import compile_training_model
import keras

assert importlib.util.find_spec("tensorflow") is None
job = find_study("small-cnn").load_definitions(image_size=16)["make_jobs"](load_dataset("demo"))[0]
model, augmentation = job.build()
augmentation(keras.Input((16, 16, 1)))
assert compile_training_model(job, model, augmentation, None).jit_compile
run = fit(replace(job, recipe=replace(job.recipe, callbacks=[keras.callbacks.ModelCheckpoint("last.keras")])))
saved_weights = keras.saving.load_model("last.keras").get_weights()
assert all((saved == trained).all() for saved, trained in zip(saved_weights, run.model.get_weights()))
run.predictions.to_csv("predictions.csv")
assert run.heat_maps(run.get_images("validation")).any()
print(run.directory)
"""

OFFLINE_FETCH_SCRIPT = """
import os
import sys

def exit_on_network_access(event, _arguments):
    if event in ("socket.connect", "socket.getaddrinfo"):
        os._exit(9)

sys.addaudithook(exit_on_network_access)
from pathlib import Path
from pneumo_keras.cli import main
from pneumo_keras.data import download

download.CHECKSUM_FILE = Path("demo.sha256")
sys.exit(main(["fetch"]))
"""


def run_python(script, *arguments, cwd, flags=(), **environment):
    """Run `script` in a new interpreter, and return the lines of its standard output."""
    command = [sys.executable, *flags, "-c", script, *map(str, arguments)]
    process = subprocess.run(
        command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True, check=False
    )
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout.splitlines()


def populate_kaggle_cache(cache_directory, dataset):
    """Store `dataset` as kagglehub stores a finished download of the Kermany dataset."""
    versions_directory = cache_directory / "datasets/paultimothymooney/chest-xray-pneumonia/versions"
    shutil.copytree(dataset.root, versions_directory / "2/chest_xray")
    (versions_directory.parent / "2.complete").touch()


def populate_hugging_face_cache(cache_directory):
    """Store an empty file for each checkpoint, as huggingface_hub stores a finished download."""
    for repository, pinned_commit in CHECKPOINTS.values():
        model_directory = cache_directory / f"models--{repository.replace('/', '--')}"
        commit = pinned_commit or "0" * 40
        for name, text in {f"snapshots/{commit}/model.safetensors": "", "refs/main": commit}.items():
            (model_directory / name).parent.mkdir(parents=True)
            (model_directory / name).write_text(text)


@pytest.mark.slow
def test_wheel_includes_model_studies_and_reference_results(tmp_path, demo, wheel):
    last_line = run_python(WHEEL_SCRIPT, demo.paths[0], cwd=tmp_path, PYTHONPATH=str(wheel))[-1]

    assert last_line.startswith(str(wheel / "pneumo_keras"))
    assert "robust-cnn" in last_line
    expected_report = (REFERENCE_REPORTS_DIRECTORY / "small-cnn/README.md").read_text()
    assert (tmp_path / "records/small-cnn/README.md").read_text() == expected_report
    assert list(list_studies(tmp_path / "lessons")) == list(list_studies())
    assert len(list(tmp_path.glob("lessons/notebooks/*.ipynb"))) == len(list_studies())


@pytest.mark.skipif(not JAX_DIRECTORY.is_dir(), reason="`make test-slow` installs JAX")
@pytest.mark.slow
def test_small_cnn_trains_on_jax_without_tensorflow(tmp_path):
    site_directory = tmp_path / "site"
    site_directory.mkdir()
    for package_path in Path(sysconfig.get_path("purelib")).iterdir():
        if not package_path.name.startswith(("tensorflow", "tf", "pneumo_keras")):
            (site_directory / package_path.name).symlink_to(package_path)
    python_path = os.pathsep.join(map(str, (PROJECT_DIRECTORY, JAX_DIRECTORY, site_directory)))

    run_directory = run_python(JAX_SCRIPT, cwd=tmp_path, flags=["-S"], PYTHONPATH=python_path, KERAS_BACKEND="jax")[-1]

    metadata = json.loads(Path(run_directory, "run.json").read_text())
    assert metadata["device"].endswith("jax")
    assert metadata["history"][-1]["loss"] < 0.8 * metadata["history"][0]["loss"]
    scores = score_groups(read_csv(tmp_path / "predictions.csv"), ["subset"], "auc")
    assert scores.auc.min() > 0.6, scores


def test_fetch_needs_no_network_after_downloads_finish(demo, tmp_path):
    populate_kaggle_cache(tmp_path, demo)
    populate_hugging_face_cache(tmp_path)
    with (tmp_path / "demo.sha256").open("w") as checksum_file:
        for path in demo.paths:
            checksum = hashlib.sha256(path.read_bytes()).hexdigest()
            print(checksum, path.relative_to(demo.root).as_posix(), file=checksum_file)

    lines = run_python(OFFLINE_FETCH_SCRIPT, cwd=tmp_path, KAGGLEHUB_CACHE=str(tmp_path), HF_HUB_CACHE=str(tmp_path))

    assert lines == [f"{name}: ready" for name in ("images", *CHECKPOINTS)]
