"""`Report` accumulates records, keeps recipes separate, and can be rendered from the records alone."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from pneumo_keras import report, reproduce
from pneumo_keras.cli import main
from pneumo_keras.data import load_dataset
from pneumo_keras.paths import REFERENCE_REPORTS_DIRECTORY
from pneumo_keras.reporting.records import MissingRecordsError, Records
from pneumo_keras.storage.output_directory import list_output_directories
from pneumo_keras.storage.output_metadata import read_metadata
from pneumo_keras.studies import Report, Results, find_study, list_studies
from pneumo_keras.studies.plan import find_mergeable_records

FAST_PARAMETERS = {"epochs": 1, "image_size": 16, "compare_unweighted": False, "compare_grouped": False}
LEGACY_REPORT = Path(__file__).parent / "fixtures/0.3.0/report"  # a demo report of small-cnn


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def recorded_jobs():
    return find_study("small-cnn").build_jobs(data="recorded")


@pytest.mark.slow
def test_records_merge_across_caches_and_stay_separate_by_parameters(tmp_path, monkeypatch, capsys):
    output_directory = tmp_path / "out"
    report_directory = output_directory / "small-cnn"

    def reproduce_predictions(cache_name, seeds, **overrides):
        monkeypatch.setenv("PNEUMO_CACHE", str(tmp_path / cache_name))
        parameters = FAST_PARAMETERS | overrides
        [outcome] = reproduce("small-cnn", data="demo", seeds=seeds, parameters=parameters, out=output_directory)
        assert outcome.report == report_directory, outcome.summary
        return (report_directory / "predictions.csv").read_text()

    first_predictions = reproduce_predictions("first-cache", [0])
    (report_directory / "notes.txt").write_text("a user's file")
    reproduce_predictions("first-cache", [0], batch_size=16)
    capsys.readouterr()
    assert reproduce_predictions("second-cache", [0, 3]).startswith(first_predictions)
    assert "seed 0: recorded" in capsys.readouterr().out
    assert len(list(tmp_path.glob("second-cache/runs/*/run.json"))) == 1
    current, archived = map(Records.read, list_output_directories(report_directory))
    assert current.provenance["parameters"]["batch_size"] == 32
    assert current.models.seed.tolist() == [0, 3]
    assert archived.provenance["parameters"]["batch_size"] == 16
    assert archived.models.seed.tolist() == [0]

    monkeypatch.setenv("PNEUMO_CACHE", str(tmp_path / "unused-cache"))
    expected = {path: data for path, data in read_files(output_directory).items() if path.suffix in (".csv", ".txt")}
    (report_directory / "report.html").unlink()
    assert all(outcome.report for outcome in report(out=output_directory))
    assert expected.items() <= read_files(output_directory).items()
    assert not (tmp_path / "unused-cache").exists()
    assert (
        'alt="Mean Grad-CAM maps of small-cnn, seed 0"' in (report_directory / "report.html").read_text()
    )  # the heat maps


@pytest.mark.slow
def test_reference_reports_render_from_records_without_cache_or_network(tmp_path, monkeypatch):
    ignored_files = shutil.ignore_patterns("local", "report.*", "*.md")
    output_directory = shutil.copytree(REFERENCE_REPORTS_DIRECTORY, tmp_path / "reports", ignore=ignored_files)
    for variable in ("PNEUMO_CACHE", "HF_HOME"):
        monkeypatch.setenv(variable, str(tmp_path / "unused-cache"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert main(["report", "--out", str(output_directory)]) == 0
    assert not (tmp_path / "unused-cache").exists()

    relative_paths = ["README.md", "data-audit/findings.csv"]
    for name in list_studies():
        if name != "data-audit":
            relative_paths += [f"{name}/predictions.csv", f"{name}/README.md"]
    for path in relative_paths:
        expected = (REFERENCE_REPORTS_DIRECTORY / path).read_text()
        assert (output_directory / path).read_text() == expected, f"{path} is out of date: run `pneumo report`"


def test_unrecorded_recipe_raises_and_clears_previous_records(recorded_jobs):
    job = recorded_jobs[0]
    study_report = Report("small-cnn", job.dataset)
    records = study_report.train(recorded_jobs)
    assert records.models.seed.nunique() >= 3
    with pytest.raises(MissingRecordsError, match="set `data`"):
        study_report.train([replace(job, recipe=replace(job.recipe, class_weights=False))])
    with pytest.raises(MissingRecordsError, match="training cell"):
        _ = records.predictions


def test_edited_recipe_split_or_experiment_sets_run_type_to_edited(monkeypatch):
    definitions = find_study("small-cnn").load_definitions(data="recorded")
    dataset = replace(definitions["dataset"], is_recorded=False)
    job = definitions["make_jobs"](dataset)[0]
    monkeypatch.setattr(Records, "has_predictions", lambda *_: True)  # skips training

    def compute_run_type(job):
        study_report = Report("small-cnn", dataset)
        study_report.train([job])
        return study_report.run_type

    assert compute_run_type(job) == "full"
    assert compute_run_type(replace(job, recipe=replace(job.recipe, epochs=1))) == "edited"
    assert compute_run_type(replace(job, split=replace(job.split, train=job.split.test))) == "edited"
    study_report = Report("small-cnn", dataset)
    study_report.compute(lambda: {})
    assert study_report.run_type == "edited"


def test_single_seed_defers_rate_and_bound_verdicts_to_the_reference(recorded_jobs):
    study_report = Report("small-cnn", recorded_jobs[0].dataset)
    records = study_report.train(recorded_jobs)
    study_report._state.recorded_metadata["the_kits"] = False  # treat the records as a user's
    for name in ("models", "predictions"):
        records.tables[name] = records.select(name, seed=0)
    study_report.judge({"CPU latency under (ms)": 999, "Trainable parameters": 422_657})
    verdicts = records.findings.set_index("claim").verdict
    assert verdicts["Accuracy"] == "not tested"
    assert verdicts["CPU latency under (ms)"] == "not tested"
    assert verdicts["Trainable parameters"] == "reproduced"
    assert "Reference verdict" in study_report._state.verdicts


@pytest.mark.slow
def test_format_1_report_is_read_and_not_modified(tmp_path):
    report_directory = shutil.copytree(LEGACY_REPORT, tmp_path / "small-cnn")
    expected_files = read_files(report_directory)
    assert Results(tmp_path).models.model.tolist() == ["small-cnn"] * 2  # without the unweighted control
    assert "0.3.0" in report(out=tmp_path)[0].summary
    [outcome] = reproduce("comparison", out=tmp_path)
    assert outcome.report
    assert read_files(report_directory) == expected_files


@pytest.mark.parametrize(("run_type", "is_mergeable"), [("full", True), ("edited", False)])
def test_format_1_records_merge_only_if_full_and_on_the_same_images(tmp_path, run_type, is_mergeable):
    study = find_study("small-cnn")
    directory = shutil.copytree(LEGACY_REPORT, tmp_path / "small-cnn")
    metadata = json.loads((directory / "provenance.json").read_text())
    (directory / "provenance.json").write_text(json.dumps(metadata | {"kind": run_type}))
    fingerprints = {
        "recipe_version": 1,
        "edited": False,
        "small-cnn, official": "small-cnn/small-cnn@1",
        "data": read_metadata(directory)["data"]["data"]["fingerprint"],
    }
    assert bool(find_mergeable_records(tmp_path, study, fingerprints).tables) == is_mergeable
    fingerprints["data"] = load_dataset("recorded").fingerprint
    assert not find_mergeable_records(tmp_path, study, fingerprints).tables


def test_report_command_rejects_directory_without_records(tmp_path, capsys):
    assert main(["report", "--out", str(tmp_path)]) == 2
    assert "no records" in capsys.readouterr().err
