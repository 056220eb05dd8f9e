"""The `pneumo` command: input validation, exit statuses, and `reproduce` from end to end."""

import errno
import json
import os
import shutil
import subprocess
import sys

import pytest
from PIL import Image

from pneumo_keras.bundles.bundle import Bundle
from pneumo_keras.bundles.preprocessing import preprocess_file
from pneumo_keras.cli import main
from pneumo_keras.commands.notebooks import copy_notebooks
from pneumo_keras.data import load_dataset
from pneumo_keras.messages import InputError, format_error
from pneumo_keras.paths import REFERENCE_REPORTS_DIRECTORY
from pneumo_keras.storage.csv_io import read_csv
from pneumo_keras.studies.discovery import list_studies
from pneumo_keras.studies.parameters import parse_value

REPORT_FILE_NAMES = {
    "README.md",
    "report.ipynb",
    "report.html",
    "predictions.csv",
    "models.csv",
    "findings.csv",
    "provenance.json",
}


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("argument_text", "expected_message"),
    [
        ("big-cnn --data demo", "big-cnn"),
        ("small-cnn --data demo -p epoch 3", "'epoch'"),
        ("data-audit --data demo -p epochs 3", "'epochs'"),
        ("small-cnn --data demo -p epochs many", "'many'"),
        pytest.param("small-cnn --data demo -p epochs 0", "epochs must be at least 1", marks=pytest.mark.slow),
        ("small-cnn --data demo -p out elsewhere", "--out"),
        ("--data demo --seeds 1,1", "seeds"),
        ("--data demo --column patient", "ROLE=COLUMN"),
        ("--data {root}/missing", "missing"),
        ("--data demo --originals {root}/missing", "missing"),
        ("--data {root}/corrupt --external demo", "--external"),
        ("--data {root}/single", "single class"),
        ("--data {root}/corrupt", "truncated.jpg"),
        ("--data {root}/corrupt/NORMAL/a.png", "a.png"),
        ("--data demo --out {root}", "not a report"),
    ],
)
def test_reproduce_rejects_invalid_input_before_running(
    write_images, tmp_path, capsys, argument_text, expected_message
):
    root = write_images(
        "single/NORMAL/a.png", "corrupt/NORMAL/a.png", "corrupt/PNEUMONIA/truncated.jpg", "small-cnn/user.png"
    )
    os.truncate(root / "corrupt/PNEUMONIA/truncated.jpg", 700)
    arguments = [argument.format(root=root) for argument in argument_text.split()]

    assert main(["reproduce", "--out", str(tmp_path / "out"), *arguments]) == 2

    captured = capsys.readouterr()
    assert expected_message in captured.err
    assert captured.err.count("pneumo: ") == 1
    assert not captured.out
    assert not list(tmp_path.glob("out/*"))


@pytest.mark.parametrize(
    ("text", "value_type", "expected"),
    [
        ("false", bool, False),
        ("True", bool, True),
        ("1e-4", float, 1e-4),
        ("3", int, 3),
        ("3, 4", list[int], [3, 4]),
    ],
)
def test_parse_value_returns_declared_type(text, value_type, expected):
    assert repr(parse_value("name", text, value_type)) == repr(expected)


def test_format_error_detects_full_disk_by_errno():
    wrapped_error = InputError("Cannot extract the archive")
    wrapped_error.__cause__ = OSError(errno.ENOSPC, "any text")
    assert "pneumo cache" in format_error(wrapped_error)
    assert "pneumo cache" not in format_error(InputError(os.strerror(errno.ENOSPC)))


def test_help_imports_no_heavy_library():
    command = [sys.executable, "-X", "importtime", "-m", "pneumo_keras", "--help"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    imported_modules = {line.split()[-1] for line in process.stderr.splitlines()}
    assert "pneumo_keras.cli" in imported_modules
    assert not imported_modules & {"numpy", "pandas", "keras", "joblib", "tqdm"}


def test_audit_prints_json_without_importing_tensorflow():
    script = "import sys; from pneumo_keras.cli import main; main(sys.argv[1:]); assert 'keras' not in sys.modules"
    command = [sys.executable, "-c", script, "audit", "--data", "demo", "--json"]
    audit = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert audit["images"] == 332
    assert audit["distinct_images"] == 329
    assert audit["patients_across_test"] == 0


def test_audit_accepts_two_images(write_images, capsys):
    assert main(["audit", "--data", str(write_images("NORMAL/a.png", "PNEUMONIA/b.png"))]) == 0
    assert capsys.readouterr().out.split()[:2] == ["images", "2"]


@pytest.mark.slow
def test_reproduce_and_export_offline_on_resized_images(demo, tmp_path, capsys, monkeypatch):
    image_directory = tmp_path / "images"
    output_directory = tmp_path / "out"
    for path in demo.paths[::4]:
        class_directory = image_directory / path.parent.name
        class_directory.mkdir(parents=True, exist_ok=True)
        with Image.open(path) as image:
            image.resize((64, 64)).save(class_directory / path.name)
    parameters = {
        "epochs": 1,
        "image_size": 34,
        "compare_unweighted": False,
        "compare_settings": False,
        "repeats": 1,
        "pretrained": "false",
    }
    command = ["reproduce", "--quick", "--out", str(output_directory)]
    command += ["--data", str(image_directory), "--external", str(image_directory)]
    for name, value in parameters.items():
        command += ["-p", name, str(value)]
    # Without pretrained weights, only the two studies that need them may fail.
    failing_studies = {"densenet", "efficientnet"}
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "no-weights"))

    assert main(command) == 1

    captured = capsys.readouterr()
    assert captured.out.startswith("Plan")
    assert "small-cnn, grouped split, seed 0: to train\n" in captured.out
    assert "small-cnn, grouped split, seed 0: training" in captured.err
    for name in failing_studies:
        assert f"{name}: FAILED." in captured.out
        assert not (output_directory / name).exists()
    assert captured.out.count("could not be downloaded") == 4  # twice in the plan and twice in the summary
    assert "| robust-cnn |" in (output_directory / "README.md").read_text()
    for name in set(list_studies()) - failing_studies:
        report_directory = output_directory / name
        assert {path.name for path in report_directory.iterdir()} >= REPORT_FILE_NAMES
        assert set(read_csv(report_directory / "findings.csv").verdict) == {"not tested"}
        assert not any(str(tmp_path).encode() in content for content in read_files(report_directory).values())
    assert "needs the originals" in (output_directory / "texture-mlp/README.md").read_text()
    html = (output_directory / "small-cnn/report.html").read_text()
    assert html.index("Quick run") < html.index("<table")
    assert "Three images of each class" not in html
    predictions = read_csv(output_directory / "small-cnn/predictions.csv")
    assert set(predictions.subset) == {"validation", "test", "external"}

    # `export` loads the notebooks' runs, including custom layers, and a bundle reproduces the report's predictions.
    bundle_directory = tmp_path / "bundle"
    for name in ("robust-cnn", "small-cnn"):
        assert main(["export", name, "--data", str(image_directory), "--out", str(bundle_directory)]) == 0
    bundle = Bundle(bundle_directory)
    images = [
        preprocess_file(path, bundle.image_size, trim=False, resize=bundle.resize)
        for path in load_dataset(image_directory).paths
    ]
    expected_probabilities = predictions.query("subset == 'external'").probability.tolist()
    assert bundle.score_images(images)[0].tolist() == pytest.approx(expected_probabilities, abs=1e-4)


@pytest.mark.slow
def test_demo_run_and_failed_run_preserve_existing_reports(tmp_path, monkeypatch, capsys):
    output_directory = tmp_path / "out"
    shutil.copytree(REFERENCE_REPORTS_DIRECTORY / "data-audit", output_directory / "data-audit")
    full_report = read_files(output_directory / "data-audit")
    command = ["reproduce", "data-audit", "--data", "demo", "--out", str(output_directory)]
    assert main(command) == 0
    demo_report = read_files(output_directory / "demo")
    assert b"Demo run on synthetic images" in demo_report[output_directory / "demo/data-audit/README.md"][:100]

    copy_notebooks(tmp_path)
    with (tmp_path / "notebooks/00_data_audit.py").open("a") as script:
        script.write("\n# %%\nraise KeyError('after saving')\n")
    monkeypatch.setenv("PNEUMO_STUDIES", str(tmp_path))
    assert main(command) == 1
    assert "data-audit: FAILED. KeyError: 'after saving'" in capsys.readouterr().out
    assert read_files(output_directory / "data-audit") == full_report
    assert read_files(output_directory / "demo") == demo_report
