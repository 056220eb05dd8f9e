"""`pneumo evaluate`."""

import json
from collections import Counter
from itertools import chain, islice, repeat
from pathlib import Path

import pytest
from prediction_tables import make_run

from pneumo_keras import evaluate, predict
from pneumo_keras.bundles.bundle import Bundle
from pneumo_keras.bundles.ood_detection import OODDetector
from pneumo_keras.cli import main
from pneumo_keras.commands.evaluate import format_conclusion
from pneumo_keras.evaluation import compute_bootstrap_intervals

TINY_BUNDLE = Path(__file__).parent / "fixtures/0.5.1/bundle"  # trained on the demo dataset


@pytest.fixture
def label_table(demo, tmp_path):
    """The demo dataset as a semicolon-separated table, with markup in a column name and in its values."""
    lines = ["File;Label;Patient ID;<b>Ward</b>;Age;Comment"]
    for index, image in demo.manifest.iterrows():
        ward = ["<script>a</script>", "![b](//x)", "![B](//x)"][index % 3]
        lines.append(f"{demo.paths[index]};{image.label};{image.patient};{ward};{index % 40},5;note {index}")
    path = tmp_path / "labels.csv"
    path.write_text("\n".join(lines), encoding="utf-8-sig")
    return path


def test_command_reports_metrics_subgroups_and_training_overlap(label_table, demo, tmp_path, capsys):
    command = ["evaluate", "--data", str(label_table), "--model", str(TINY_BUNDLE), "--out", str(tmp_path / "out")]
    assert main([*command, "--json", "--by", "<b>Ward</b>", "Comment"]) == 0

    summary = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)
    predictions = predict(*demo.paths, model=TINY_BUNDLE, score_all=True).prediction
    assert summary["images"] == len(demo)
    assert summary["accuracy"] == pytest.approx((predictions == demo.manifest.label).mean())
    low, high = summary["intervals"]["accuracy"]
    assert low < summary["accuracy"] < high
    assert summary["interval_method"] == "patient bootstrap"
    assert summary["in_training"] == len(Bundle(TINY_BUNDLE).training_hashes)
    for column, expected_count in {"<b>Ward</b>": 2, "Age": 4}.items():
        image_counts = [row["images"] for row in summary["subgroups"] if row["column"] == column]
        assert len(image_counts) == expected_count
        assert sum(image_counts) == len(demo)

    page = (tmp_path / "out/report.html").read_text()
    assert "in the model's training set" in page
    assert "No subgroups by Comment" in page
    assert "<script" not in page
    assert "<b>" not in page
    assert page.count("<figcaption") == 2
    assert f"{len(demo)} user-supplied images with fingerprint" in page
    assert "labels.csv" not in page


@pytest.mark.slow
@pytest.mark.parametrize("counts", [{}, {"too_small": 7, "turned": 2}])
def test_rejections_are_counted_and_explained_by_reason(monkeypatch, counts):
    reasons = chain(Counter(counts).elements(), repeat(""))
    monkeypatch.setattr(OODDetector, "find_rejection_reasons", lambda _, images, __: list(islice(reasons, len(images))))
    evaluation = evaluate("demo", TINY_BUNDLE)
    page = evaluation.to_html()
    assert {row["reason"]: row["images"] for row in evaluation.summary["rejections"]} == counts
    assert Counter(evaluation.predictions.query("out_of_scope == 1").rejection_reason) == counts
    assert ("Rejected images" in page) == bool(counts)
    for reason, count in counts.items():
        message = Bundle(TINY_BUNDLE).describe_rejection(reason)
        assert f"{count} rejected:</strong> {message}" in page
        assert f"{count} rejected: {message}" in str(evaluation)


@pytest.mark.parametrize(
    ("accuracy", "expected"), [(0.9, "better than"), (0.5, "not significantly better than"), (0.2, "worse than")]
)
def test_conclusion_compares_model_with_majority_class(accuracy, expected):
    predictions = make_run(accuracy).assign(in_training=0)
    conclusion = format_conclusion(predictions, compute_bootstrap_intervals(predictions))
    assert f'is {expected} always predicting "pneumonia": its accuracy is {accuracy:.1%}, against 50.0%' in conclusion
    assert ("not significantly above chance" in conclusion) == (accuracy <= 0.5)


@pytest.mark.slow
def test_shipped_model_accuracy_on_original_files_matches_model_card(real_data):
    summary = evaluate(real_data / "kermany-test-originals").summary
    assert summary["images"] == 624
    assert summary["accuracy"] == pytest.approx(Bundle().metadata["scores"]["test"]["accuracy"], abs=0.01)
