"""Shareable output files contain no patient identifiers."""

import json
import re

import pandas as pd
import pytest

from pneumo_keras.cli import main

BASE64_PATTERN = r"[A-Za-z0-9+/=]{200,}"


@pytest.fixture
def label_table(write_images):
    """Twenty patients with six images each. Every identifying value contains the marker "Zq"."""
    patient = pd.Series(range(120)) // 6
    table = pd.DataFrame(
        {
            "file": [f"Zq{index // 6}/Zq{index}.png" for index in range(120)],
            "label": patient % 2,
            "MRN": patient.map("Zq-{}".format),
            "mother": (patient // 2).map("Zq^{}".format),
            "Sex": (patient < 10).map({True: "F", False: "M"}),
            "machine": (patient < 6).map({True: "A", False: "B"}),
            "Site": (patient == 0).map({True: "Zq's home", False: "clinic"}),
        }
    )
    path = write_images(*table.file) / "labels.csv"
    table.to_csv(path, index=False)
    return path


def assert_no_identifiers(output_directory):
    """Check every text file. Only the `image` column of a CSV file may contain an identifier."""
    for path in output_directory.rglob("*.*"):
        if path.suffix == ".png":
            continue
        if path.suffix == ".csv":
            text = pd.read_csv(path, dtype=str).drop(columns="image", errors="ignore").to_csv()
        else:
            text = re.sub(BASE64_PATTERN, "", path.read_text(errors="replace"))  # removes embedded figures
        assert "zq" not in text.lower(), path


def assert_privacy_notices(output_directory, console_output):
    assert (output_directory / "PRIVATE.txt").exists()
    assert "They are private" in (output_directory / "report.html").read_text()
    assert console_output.splitlines()[-1].startswith("Private")


@pytest.mark.parametrize(
    ("options", "expected_columns"), [([], {"Sex"}), (["--by", "machine", "mother"], {"Sex", "machine"})]
)
def test_subgroups_need_allowed_column_and_enough_patients(label_table, tmp_path, capsys, options, expected_columns):
    output_directory = tmp_path / "out"
    assert main(["evaluate", "--data", str(label_table), "--out", str(output_directory), "--json", *options]) == 0
    captured = capsys.readouterr()
    assert {row["column"] for row in json.loads(captured.out)["subgroups"]} == expected_columns
    assert "Zq" not in captured.out
    assert_no_identifiers(output_directory)
    assert_privacy_notices(output_directory, captured.err)


@pytest.mark.slow
def test_study_report_contains_no_identifiers(label_table, tmp_path, capsys):
    command = ["reproduce", "data-audit", "--data", str(label_table), "--column", "patient=mother"]
    assert main([*command, "--out", str(tmp_path / "r{seed}")]) == 0
    report_directory = tmp_path / "r{seed}/data-audit"
    assert_no_identifiers(report_directory)
    assert_privacy_notices(report_directory, capsys.readouterr().out)
    assert pd.read_csv(report_directory / "images.csv").patient.nunique() == 10
