"""The plan of `pneumo reproduce`, and the order in which it runs the studies."""

import subprocess
import sys
import threading
from types import SimpleNamespace

import pytest

from pneumo_keras.commands import reproduce
from pneumo_keras.studies import find_study, plan, runner
from pneumo_keras.studies.plan import Plan, PlannedJob, format_plans
from pneumo_keras.studies.runner import Outcome, StudyRequest

REFERENCE_MODELS_CSV = """\
model,split,seed,training_seconds,trained_on,processor
small-cnn,official,0,600,"2 CPU cores, tensorflow",Xeon
small-cnn,official,1,45,"H100, jax",
small-cnn,grouped,0,7200,,
"""


@pytest.fixture
def reference_metadata(tmp_path, monkeypatch):
    """Replace the reference report of small-cnn, and return its mutable metadata."""
    metadata = {"work": {"recipe_version": find_study("small-cnn").recipe_version}}
    report_directory = tmp_path / "reference/small-cnn"
    report_directory.mkdir(parents=True)
    (report_directory / "models.csv").write_text(REFERENCE_MODELS_CSV)
    monkeypatch.setattr(plan, "REFERENCE_REPORTS_DIRECTORY", report_directory.parent)
    monkeypatch.setattr(plan, "read_metadata", lambda _directory: metadata)
    return metadata


def describe_reference_time(model_name, split_name, seed):
    job = SimpleNamespace(name=model_name, split=SimpleNamespace(name=split_name, seed=seed))
    return plan._describe_reference_time(find_study("small-cnn"), job)


@pytest.mark.parametrize(
    ("model_name", "split_name", "seed", "expected"),
    [
        ("small-cnn", "official", 0, "10 min on 2 CPU cores, tensorflow, Xeon"),
        ("small-cnn", "official", 1, "45 s on H100, jax"),
        ("small-cnn", "official", 7, "10 min on 2 CPU cores, tensorflow, Xeon"),
        ("small-cnn", "grouped", 0, "2.0 h on unrecorded hardware"),
        ("small-cnn", "random", 0, ""),
        ("other-model", "official", 0, ""),
    ],
)
def test_reference_time_matches_model_and_split(reference_metadata, model_name, split_name, seed, expected):
    assert describe_reference_time(model_name, split_name, seed) == expected


def test_reference_time_names_different_recipe_version(reference_metadata):
    reference_metadata["work"]["recipe_version"] = 0
    assert describe_reference_time("small-cnn", "official", 1) == "45 s on H100, jax, with recipe version 0"


@pytest.mark.parametrize(
    ("parameters", "status", "has_reference_time"),
    [
        ({}, "to train", True),
        ({"compare_grouped": False}, "resumes after epoch 2", True),
        ({}, "cached", False),
        ({"quick": True}, "to train", False),
        ({"epochs": 3}, "to train", False),
        ({"data": "demo"}, "to train", False),
    ],
)
def test_only_default_recipe_on_kermany_has_reference_time(
    reference_metadata, tmp_path, monkeypatch, parameters, status, has_reference_time
):
    # The "recorded" dataset has Kermany's manifest, but not the images that `get_job_status` requires.
    monkeypatch.setattr("pneumo_keras.training.trainer.get_job_status", lambda _job: status)
    jobs = plan._plan_jobs(find_study("small-cnn"), {"data": "recorded"} | parameters, {}, tmp_path)
    [job] = [job for job in jobs if job.name == "small-cnn, official split, seed 0"]
    assert job.status == status
    assert bool(job.reference_time) == has_reference_time


def test_format_plans_explains_reference_times():
    untimed_plans = {
        "data-audit": Plan(),
        "densenet": Plan(error="No weights."),
        "a": Plan([PlannedJob("x", "cached")]),
    }
    assert format_plans(untimed_plans) == "Plan\n  data-audit\n  densenet: No weights.\n  a\n    x: cached"

    text = format_plans({"a": Plan([PlannedJob("x", "to train", "10 min on H100")])})
    assert "    x: to train (reference run: 10 min on H100)\n" in text
    assert "recorded for the reference results" in text


@pytest.mark.slow
def test_build_plans_needs_no_main_guard_and_imports_no_tensorflow(tmp_path):
    script = """
import sys
from pathlib import Path
from pneumo_keras.studies.plan import build_plans, format_plans
print(format_plans(build_plans({"small-cnn": {"data": "demo", "image_size": 17}}, {}, Path("out"))))
assert not {"tensorflow", "keras"} & set(sys.modules)
"""
    (tmp_path / "script.py").write_text(script)
    process = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stderr
    assert process.stdout.count("small-cnn, official split, seed 0: to train\n") == 1


@pytest.mark.parametrize(
    ("parameters", "status", "expected_mode"),
    [
        ({"data": "images"}, "to train", "alone"),
        ({"data": "images"}, "recorded", "concurrent"),
        ({"data": "images", "quick": True}, "to train", "concurrent"),
        ({"data": "demo"}, "to train", "concurrent"),
    ],
)
def test_only_full_training_runs_alone(monkeypatch, tmp_path, parameters, status, expected_mode):
    def run_study(name, *_):
        is_main_thread = threading.current_thread() is threading.main_thread()
        return Outcome(name, None, "alone" if is_main_thread else "concurrent")

    monkeypatch.setattr(reproduce, "run_study", run_study)
    monkeypatch.setattr(runner, "run_study", run_study)
    names = ["small-cnn", "densenet"]
    requests = [StudyRequest(name, parameters, tmp_path) for name in names]
    plans = dict.fromkeys(names, Plan([PlannedJob("job", status)]))
    assert reproduce._run_locally(requests, plans) == [Outcome(name, None, expected_mode) for name in names]
