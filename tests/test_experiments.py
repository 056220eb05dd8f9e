"""Sweeps, cross-validation, the table of recorded runs, and the records of a notebook that papermill runs."""

import io
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import distributed
import jupytext
import pandas as pd
import pytest

from pneumo_keras import new, report, reproduce
from pneumo_keras.cli import main
from pneumo_keras.commands.runs import format_runs, runs
from pneumo_keras.data import load_dataset
from pneumo_keras.messages import InputError
from pneumo_keras.paths import REFERENCE_REPORTS_DIRECTORY
from pneumo_keras.reporting.experiment_report import publish_experiment
from pneumo_keras.reporting.records import Records
from pneumo_keras.storage.csv_io import read_csv
from pneumo_keras.studies import Report, find_study, read_parameter_file
from pneumo_keras.studies.experiments import Configuration, list_configurations
from pneumo_keras.studies.sweeps import expand_sweep

MARKUP = r"=<b>50%_a&b|$\x$"
LABELS = [0, 0, 1, 1]
PERFECT, MIXED, REVERSED = [0.1, 0.2, 0.8, 0.9], [0.1, 0.7, 0.6, 0.9], [0.9, 0.8, 0.2, 0.1]


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def create_records(run_definitions, folds=None):
    """Build an experiment's records from tuples of configuration, parameters, split and probabilities by subset."""
    metadata = {"format": 3, "study": "small-cnn", "kind": "partial", "folds": folds, "failed": [], "work": {}}
    metadata |= {"private": False, "has_patient_ids": True}
    metadata["data"] = {"data": {"description": "8 images", "fingerprint": "abc"}}
    records = Records(provenance=metadata)
    for configuration, parameters, split, validation, test in run_definitions:
        identity = {"model": "cnn", "split": split, "seed": 0, "configuration": configuration}
        row = identity | {"run_id": f"id{configuration}{split}", "study_parameters": json.dumps(parameters)}
        records.append_rows("models", pd.DataFrame([row]))
        records.append_rows("history", pd.DataFrame([identity]))
        for subset, probabilities in {"validation": validation, "test": test}.items():
            rows = pd.DataFrame({"label": LABELS, "probability": probabilities, "subset": subset, **identity})
            records.append_rows("predictions", rows.assign(prediction=(rows.probability >= 0.5).astype(int)))
    return records


@pytest.fixture
def sweep_directory(tmp_path):
    """A recorded sweep whose order by validation is the reverse of its order by test."""
    records = create_records(
        [
            (0, {"learning_rate": 1e-12, "note": MARKUP, "epochs": 2, "seed": None}, "official", REVERSED, PERFECT),
            (1, {"learning_rate": 0.1, "note": "a\nb", "epochs": 2, "seed": 7}, "official", PERFECT, REVERSED),
            (2, {"learning_rate": 3e-5, "note": "007", "epochs": 2, "seed": 7}, "official", MIXED, MIXED),
        ]
    )
    directory = tmp_path / "experiments/small-cnn-0"
    publish_experiment(records, directory)
    return directory


def test_sweep_ranks_by_validation_and_escapes_its_page(sweep_directory):
    ranking = read_csv(sweep_directory / "ranking.csv")
    assert ranking[["rank", "learning_rate", "validation_auc", "test_auc"]].to_numpy().tolist() == [
        [1, 0.1, 1, 0],
        [2, 3e-5, 0.75, 0.75],
        [3, 1e-12, 0, 1],
    ]
    page = (sweep_directory / "report.html").read_text()
    assert "&lt;b&gt;50%_a&amp;b|$\\x$" in page
    assert "3e-05" in page
    assert "data:image/png" in page


def test_test_scores_break_no_tie(tmp_path):
    definitions = [(0, {"epochs": 1}, "official", MIXED, REVERSED), (1, {"epochs": 2}, "official", MIXED, PERFECT)]
    publish_experiment(create_records(definitions), tmp_path / "tie")
    assert read_csv(tmp_path / "tie/ranking.csv")[["epochs", "rank"]].to_numpy().tolist() == [[1, 1], [2, 1]]


def test_pooled_row_scores_all_out_of_fold_predictions(tmp_path):
    records = create_records([(0, {}, "fold-1", REVERSED, PERFECT), (0, {}, "fold-2", REVERSED, MIXED)], folds=2)
    publish_experiment(records, tmp_path / "folds")
    assert read_csv(tmp_path / "folds/folds.csv")[["split", "images", "accuracy", "auc"]].to_numpy().tolist() == [
        ["fold-1", 4, 1, 1],
        ["fold-2", 4, 0.75, 0.75],
        ["pooled", 8, 0.875, 0.9375],
    ]


def test_report_renders_an_experiment_from_its_records(sweep_directory, tmp_path):
    expected_files = read_files(sweep_directory)
    (sweep_directory / "report.html").unlink()
    [outcome] = report("small-cnn", out=tmp_path)
    assert read_files(outcome.report) == expected_files


def test_runs_has_the_differing_parameters_in_every_format(sweep_directory, tmp_path, capsys):
    def list_runs(output_format):
        assert main(["runs", "--out", str(tmp_path), "--format", output_format]) == 0
        text = capsys.readouterr().out
        assert text == format_runs(runs(tmp_path), output_format) + "\n"
        return text

    for name in ("copy", ".unfinished-small-cnn"):
        shutil.copytree(sweep_directory, tmp_path / name)
    rows = json.loads(list_runs("json"))
    assert list(rows[0])[6:10] == ["learning_rate", "note", "seed (parameter)", "validation_accuracy"]
    assert [(row["learning_rate"], row["note"]) for row in rows] == [(1e-12, MARKUP), (0.1, "a\nb"), (3e-5, "007")]
    assert pd.read_csv(io.StringIO(list_runs("csv"))).note[0] == f"'{MARKUP}"
    assert r"1e-12 & =\textless{}b\textgreater{}50\%\_a\&b\textbar{}\$\textbackslash x\$ & default" in list_runs(
        "latex"
    )
    assert "| 1e-12 | =&lt;b&gt;50%&#95;a&amp;b&#124;&#36;&#92;x&#36; |" in list_runs("markdown")
    assert len(list_runs("table").splitlines()) == 4


def test_runs_reads_reports_of_earlier_releases(tmp_path):
    shutil.copytree(Path(__file__).parent / "fixtures/0.3.0/report", tmp_path / "demo/small-cnn")
    assert runs(tmp_path).model.tolist() == read_csv(tmp_path / "demo/small-cnn/models.csv").model.tolist()
    table = runs(REFERENCE_REPORTS_DIRECTORY / "densenet").set_index("model")
    assert set(table.batch_size["densenet121"]) == {32}
    assert set(table.batch_size[["densenet121, batch 8"]]) == {8}
    with pytest.raises(InputError, match="no records"):
        runs(tmp_path / "missing")


def test_parameter_file_separates_options_from_parameters(tmp_path):
    path = tmp_path / "parameters.yaml"
    path.write_text("epochs: 2\noutput_directory: here\nsweep:\n- {a: [1e-4, 2], b: [3, 4]}\n- {c: text}\n- {}\n")
    options = read_parameter_file(path)
    assert (options["parameters"], options["out"]) == ({"epochs": 2}, "here")
    assert expand_sweep(options["sweep"]) == [
        *({"a": a, "b": b} for a in ("1e-4", 2) for b in (3, 4)),
        {"c": "text"},
        {},
    ]


def test_equal_combinations_are_one_configuration():
    combinations = [{"small-cnn": values} for values in ({}, {"batch_size": 32}, {"batch_size": 8})]
    configurations = list_configurations({"small-cnn": {}}, combinations, None)
    assert list(map(str, configurations)) == ["small-cnn", "small-cnn batch_size=8"]


@pytest.mark.parametrize(
    ("study_name", "text", "message"),
    [
        ("small-cnn", "sweep: [", "Cannot read"),
        ("small-cnn", "epochs: !!python/name:int", "Cannot read"),
        ("small-cnn", "- 1", "must map parameter names"),
        ("small-cnn", "sweep:\nepochs: [1, 2]", "is empty"),
        ("small-cnn", "sweep: [1, 2]", "sweep must map"),
        ("small-cnn", "sweep: {epochs: []}", "at least one value"),
        ("small-cnn", "sweep: {epochs: [1], epochs: [2]}", "'epochs' is repeated"),
        ("small-cnn", "sweep: {epoch: [1]}", "Unknown parameter 'epoch'"),
        ("small-cnn", "sweep: {epochs: [1, many]}", "'many'"),
        ("small-cnn", "sweep: {seeds: [1, 2]}", "--seeds"),
        ("small-cnn", "data: [a]", "'data'"),
        ("small-cnn", "quick: perhaps", "'perhaps'"),
        ("small-cnn", "folds: 2.5", "whole number"),
        ("texture-mlp", "folds: 5", "trains no image model"),
    ],
)
def test_invalid_parameter_file_writes_nothing(tmp_path, capsys, study_name, text, message):
    path = tmp_path / "parameters.yaml"
    path.write_text(text)
    assert main(["reproduce", study_name, "-f", str(path), "--data", "demo", "--out", str(tmp_path / "out")]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
@pytest.mark.parametrize("study_name", ["small-cnn", "densenet", "efficientnet", "robust-cnn"])
def test_each_study_has_one_main_job_for_each_seed_and_fold(study_name):
    jobs = Configuration(study_name, {"data": "demo", "seeds": [0, 1]}, {}, 2).build_jobs()
    assert [(job.split.seed, job.split.name) for job in jobs] == [
        (0, "fold-1"),
        (0, "fold-2"),
        (1, "fold-1"),
        (1, "fold-2"),
    ]


def test_output_directory_is_rejected_for_recorded_results(tmp_path, monkeypatch):
    for name, value in (find_study("small-cnn").defaults | {"output_directory": str(tmp_path)}).items():
        monkeypatch.setattr(sys.modules["__main__"], name, value, raising=False)
    with pytest.raises(InputError, match="is for new records"):
        Report("small-cnn", load_dataset("recorded"))


@pytest.fixture
def linear_study(tmp_path, monkeypatch):
    """A study from `pneumo new` with a linear model on one split, whose output is invalid if `epochs` is 3."""
    main(["notebooks", str(tmp_path / "studies")])
    monkeypatch.setenv("PNEUMO_STUDIES", str(tmp_path / "studies"))
    study = new("linear")
    script = study.source.read_text().replace("(16, 32, 64)", "()").replace("available_splits(dataset)", '["grouped"]')
    script = script.replace(
        "keras.Model(inputs, outputs)", "keras.Model(inputs, outputs + 2 if epochs == 3 else outputs)"
    )
    study.source.write_text(script.replace("image_size: int = 64", "image_size: int = 8"))
    return study


@pytest.mark.slow
def test_cross_validated_sweep_runs_on_dask_and_resumes_locally(linear_study, write_images, tmp_path, capsys):
    table = pd.DataFrame({"file": [f"Zq{index}.png" for index in range(80)], "label": [0, 1] * 40})
    table = table.assign(MRN=table.file.str[:-4], fold=["Zq-north"] * 40 + ["Zq-south"] * 40)
    table_path = write_images(*table.file) / "labels.csv"
    table.to_csv(table_path, index=False)
    options = {"data": table_path, "folds": 2, "out": tmp_path / "out"}

    with distributed.LocalCluster(n_workers=1, host="127.0.0.1", dashboard_address=None) as cluster:
        [first] = reproduce("linear", sweep={"epochs": 1}, scheduler=cluster.scheduler_address, **options)
    expected_files = read_files(first.report)
    capsys.readouterr()
    second, failure = reproduce("linear", sweep={"epochs": [3, 1, 2]}, **options)

    assert capsys.readouterr().out.count(": cached") == 2
    assert failure.report is None
    assert "epochs=3" in failure.summary
    assert "linear epochs=3" in (second.report / "report.html").read_text()
    assert read_files(first.report) == expected_files
    listed_runs = runs(tmp_path / "out")[["epochs", "split"]].to_numpy().tolist()
    assert sorted(listed_runs) == [[1, "fold-1"], [1, "fold-2"], [2, "fold-1"], [2, "fold-2"]]
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["experiments"]
    assert (second.report / "PRIVATE.txt").exists()
    for path in set(second.report.iterdir()) - {second.report / "sweep.png"}:
        text = (
            read_csv(path).drop(columns="image", errors="ignore").to_csv()
            if path.suffix == ".csv"
            else path.read_text()
        )
        assert "Zq" not in re.sub(r"base64,[^\"]*", "", text)
        assert str(tmp_path) not in text


@pytest.mark.slow
def test_concurrent_papermill_runs_merge_their_records(linear_study, tmp_path):
    notebook_path = linear_study.source.with_suffix(".ipynb")
    jupytext.write(linear_study.read_notebook(), notebook_path)
    options = ["-p", "epochs", "1", "-p", "output_directory", "results"]
    commands = [
        [sys.executable, "-m", "papermill", notebook_path, f"{seed}.ipynb", "-p", "seeds", seed, *options]
        for seed in ("1", "2")
    ]
    processes = [subprocess.Popen(command, cwd=tmp_path) for command in commands]
    assert [process.wait() for process in processes] == [0, 0]

    table = runs(tmp_path / "results")
    assert sorted(table.seed) == [1, 2]
    assert table.test_auc.notna().all()
    assert str(tmp_path) not in (tmp_path / "results/linear/provenance.json").read_text()
    [outcome] = report(out=tmp_path / "results")
    assert outcome.report, outcome.summary
    assert "Learning curves" in (outcome.report / "report.html").read_text()
