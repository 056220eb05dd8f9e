"""Backward compatibility with `fixtures/0.5.1`, the outputs of release 0.5.1 on synthetic images."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
from test_output_directory import read_file_contents

from pneumo_keras import compare, evaluate, report, reproduce
from pneumo_keras.cli import main
from pneumo_keras.reporting.records import Records
from pneumo_keras.storage.migrations import migrate_recipe_ids
from pneumo_keras.storage.output_directory import list_output_directories
from pneumo_keras.storage.output_metadata import COMPARISON, EVALUATION, read_metadata


@pytest.fixture
def legacy_outputs(tmp_path, monkeypatch):
    directory = shutil.copytree(Path(__file__).parent / "fixtures/0.5.1", tmp_path / "outputs")
    (directory / "study/notebooks/07_my_paper.py").touch()  # the source must not be older than its .ipynb
    monkeypatch.chdir(directory)
    return directory


def read_record_files(directory):
    return {path.name: path.read_bytes() for path in directory.glob("*.csv") if path.name != "findings.csv"}


def test_bundle_reproduces_and_overwrites_stored_predictions(legacy_outputs, demo):
    (legacy_outputs / "scans").mkdir()
    for path in demo.root.glob("val/*/*.jpeg"):
        shutil.copy(path, legacy_outputs / "scans")
    expected = pd.read_csv("predictions.csv")
    assert main(["predict", "scans", "--model", "bundle", "--all", "--out", "predictions.csv"]) == 0
    pd.testing.assert_frame_equal(pd.read_csv("predictions.csv"), expected, atol=1e-4)


def test_evaluate_reproduces_stored_evaluation(legacy_outputs):
    expected = read_metadata(legacy_outputs / "evaluation", EVALUATION)
    summary = evaluate("demo", "bundle", "evaluation", subset="test").summary
    assert summary["images"] == expected["images"]
    assert summary["auc"] == pytest.approx(expected["auc"], abs=1e-3)


@pytest.mark.slow
def test_compare_reproduces_stored_comparison(legacy_outputs):
    [expected] = read_metadata(legacy_outputs / "comparison", COMPARISON)["entries"]
    [entry] = compare("comparison/predictions.csv", out="comparison").summary
    assert entry["accuracy"] == pytest.approx(expected["accuracy"])
    assert entry["auc"] == pytest.approx(expected["auc"])


@pytest.mark.slow
@pytest.mark.parametrize("study_name", ["small-cnn", "my-paper"])
def test_report_renders_stored_records_without_changing_them(legacy_outputs, monkeypatch, study_name):
    if study_name == "my-paper":
        monkeypatch.setenv("PNEUMO_STUDIES", str(legacy_outputs / "study"))
    directory = legacy_outputs / "reports" / study_name
    expected = read_record_files(directory)
    [outcome] = report(study_name, out="reports")
    assert outcome.report == directory, outcome.summary
    assert read_record_files(directory) == expected
    assert "Recorded by release 0.5.1 or earlier" in (directory / "README.md").read_text()
    assert json.loads((directory / "provenance.json").read_text())["format"] == 3


@pytest.mark.slow
def test_reproduce_trains_stored_study_and_archives_its_report(legacy_outputs, monkeypatch):
    monkeypatch.setenv("PNEUMO_STUDIES", str(legacy_outputs / "study"))
    expected = sorted(read_file_contents(legacy_outputs / "reports/my-paper").values())
    [outcome] = reproduce("my-paper", data="demo", parameters={"epochs": 2, "image_size": 16}, out="reports")
    assert outcome.report, outcome.summary
    assert len(Records.read(outcome.report).models) == 3
    archive_directory = list_output_directories(outcome.report)[1]
    assert sorted(read_file_contents(archive_directory).values()) == expected


@pytest.mark.parametrize(
    ("recipe_hash", "expected"),
    [
        ("c4fe4fbb2042cd3fe5025772", {"recipe_version": 1, "small-cnn, official": "small-cnn/small-cnn@1"}),
        ("0123456789abcdef01234567", {"recipe_version": "unknown", "small-cnn, official": "0123456789abcdef01234567"}),
    ],
)
def test_migrate_recipe_ids_assigns_version_1_only_to_known_hashes(recipe_hash, expected):
    fingerprints = {"data": "fingerprint", "small-cnn, official": recipe_hash, "edited": False}
    migrated = migrate_recipe_ids({"study": "small-cnn", "data": {"data": {}}, "work": fingerprints})
    assert migrated["work"] == fingerprints | expected
    assert migrate_recipe_ids(migrated) == migrated
