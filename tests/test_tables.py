"""Tables preserve arbitrary text, and compare a run with the reference results."""

import csv
import html
import random

import numpy as np
import pandas as pd

from pneumo_keras.evaluation import Estimate
from pneumo_keras.paths import REFERENCE_REPORTS_DIRECTORY
from pneumo_keras.reporting.claim_tables import build_reference_table, format_verdict_tables
from pneumo_keras.reporting.page import convert_markdown_to_html
from pneumo_keras.reporting.tables import describe_accelerators, format_markdown_table, read_csv
from pneumo_keras.storage.csv_io import write_csv
from pneumo_keras.studies import find_study, format_table


def generate_special_character_names():
    rng = random.Random(0)
    fragments = [*"=+-@'\",|*_`$\\&é7", "<b>", "[a](b)", "&lt;", "007", "NA"]
    return ["007", "NA", *("".join(rng.choices(fragments, k=rng.randint(1, 5))) for _ in range(200))]


def test_csv_round_trip_preserves_text_and_escapes_formulas(tmp_path):
    path = tmp_path / "table.csv"
    table = pd.DataFrame({"image": generate_special_character_names(), "ours": -0.5})
    write_csv(table, path)
    pd.testing.assert_frame_equal(read_csv(path), table)
    with path.open(encoding="utf-8") as file:
        assert not any(row[0].startswith(tuple("=+-@")) for row in csv.reader(file))


def test_markdown_table_renders_text_literally():
    names = generate_special_character_names()
    page = convert_markdown_to_html(format_markdown_table(pd.DataFrame({"image": names})), allow_html=True)
    cells = [part.partition("</td>")[0] for part in page.split("<td>")[1:]]
    assert not any("<" in cell for cell in cells)
    assert [html.unescape(cell) for cell in cells] == names


def test_describe_accelerators_counts_runs_unless_all_used_cpus():
    models = pd.DataFrame({"trained_on": ["H100, jax", "2 CPU cores, tensorflow", "H100, jax"]})
    assert describe_accelerators(models) == "H100, jax (2 of 3 runs); 2 CPU cores, tensorflow (1 of 3 runs)"
    assert describe_accelerators(models[1:2]) == ""
    assert describe_accelerators(pd.DataFrame()) == ""


def test_describe_accelerators_accounts_for_runs_without_a_recorded_device():
    models = pd.DataFrame({"trained_on": ["H100, jax", None, ""]})
    assert describe_accelerators(models) == "H100, jax (1 of 3 runs); unrecorded hardware (2 of 3 runs)"


def test_format_table_has_readable_names_and_no_nan_or_repr():
    columns = {
        "accuracy": [0.9, np.nan],
        "auc": [Estimate(0.9, 0.8, 0.95), Estimate(np.nan)],
        "epochs": [30, np.nan],
        "file_bytes": pd.array([1234567, None], "Int64"),
        "is_best": [np.True_, None],
        "shape": [(np.int64(7), 7), []],
    }
    table = pd.DataFrame(columns, pd.Index(["a", "b"], name="model"))
    header, _, first_row, second_row = format_table(table).data.splitlines()
    assert header == "| Model | Accuracy | AUC | Epochs | File size (bytes) | Is best | Shape |"
    assert first_row == "| a | 90.0% | 0.900 (0.800 to 0.950) | 30 | 1,234,567 | yes | 7, 7 |"
    assert second_row == "| b |" + "  |" * 6
    assert "| 0.90 | 0.900 " in format_table(table, {"accuracy": ".2f"}).data


def test_sentence_that_many_verdicts_share_is_printed_once():
    claims = [claim for claim in find_study("small-cnn").claims if claim.kind == "rate"]
    reasons = ["Own 1.5. Shared. All.", "Shared. All.", "Shared. All.", "Rare. All.", "Rare. All."]
    findings = pd.DataFrame({"claim": [claim.name for claim in claims], "verdict": "reproduced", "reason": reasons})
    markdown = format_verdict_tables(claims, findings)
    assert [markdown.count(text) for text in ("Shared.", "All.", "Rare.", "See note 1.")] == [1, 1, 2, 3]
    assert "| Own 1.5. See note 1. |" in markdown
    assert markdown.endswith("1. Shared.")


def test_reference_table_flags_values_outside_the_reference_interval():
    reference = read_csv(REFERENCE_REPORTS_DIRECTORY / "small-cnn/findings.csv")
    findings = reference.copy()
    findings.loc[findings.claim == "Recall", "ours"] = 0.5
    findings.loc[findings.claim == "Trainable parameters", "ours"] = 7
    table = build_reference_table(find_study("small-cnn").claims, findings, reference)
    assert len(table) == 8
    assert table.Claim[table.Inside == "no"].tolist() == ["Recall", "Trainable parameters"]
