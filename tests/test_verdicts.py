"""The verdict rules, on constructed predictions, and the tables that show them."""

import json
from pathlib import Path

import pandas as pd
import pytest
from prediction_tables import make_run, make_runs

from pneumo_keras.evaluation import Estimate
from pneumo_keras.evaluation.claims import Claim
from pneumo_keras.evaluation.verdicts import Grid, compute_findings, judge_claim
from pneumo_keras.messages import InputError
from pneumo_keras.reporting.claim_tables import (
    COUNTING_RULE,
    build_reference_table,
    build_verdict_table,
    format_verdict_counts,
    format_verdict_summary,
    format_verdict_tables,
)
from pneumo_keras.storage.csv_io import read_csv, write_csv

ACCURACIES = [0.9, 0.88, 0.92, 0.89, 0.91]  # the prediction interval is 0.852 to 0.948
HIGH_ACCURACIES = [0.95, 0.955, 0.96, 0.965, 0.97]  # 0.936 to 0.984


def make_claim(kind, printed, better="higher", name="c", **fields):
    return Claim(name, kind, printed, "p. 1", better, **{"metric": "accuracy", "model": "m", "split": "s"} | fields)


def compute_finding(claim, predictions, measured=None, **options):
    return compute_findings([claim], predictions, measured or {}, **options).iloc[0]


def make_grid_runs(accuracies_by_setting):
    """Return runs with the assumed settings and each variation, and a grid of two batch sizes."""
    runs, models = [make_runs(ACCURACIES)], [{"model": "m"}]
    for setting, accuracies in accuracies_by_setting.items():
        runs.append(make_runs(accuracies, model=f"m, {setting}"))
        models.append({"model": f"m, {setting}", "varies": "m", setting: 8})
    return pd.concat(runs), Grid({"batch": [8, 32]}, pd.DataFrame(models).assign(split="s"))


@pytest.mark.parametrize(
    ("claim", "estimate", "expected"),
    [
        (make_claim("rate", "92%"), (0.9, 0.88, 0.916), "reproduced"),  # 92% may be 91.5%
        (make_claim("rate", "92.0%"), (0.9, 0.88, 0.916), "not reproduced"),
        (make_claim("rate", "0.85"), (0.9, 0.88, 0.92), "exceeded"),
        (make_claim("rate", "0.85", "lower"), (0.9, 0.88, 0.92), "not reproduced"),
        (make_claim("rate", "90%"), (0.9, 0.84, 0.95), "inconclusive"),
        (make_claim("best-of", "99%"), (0.9, 0.84, 0.95), "not reproduced"),
        (make_claim("exact", "1.7772E-07"), (1.777158e-07,), "reproduced"),
        (make_claim("exact", "1.7772E-07"), (1.77714e-07,), "not reproduced"),
        (make_claim("exact", "423,000"), (422657,), "not reproduced"),
        (make_claim("exact", "423,000", rounded_to=1000), (422657,), "reproduced"),
        (make_claim("bound", "5", "lower"), (4.9,), "reproduced"),
        (make_claim("bound", "5", "lower"), (5.1,), "not reproduced"),
        (make_claim("informational", "26"), (3,), "reported"),
        (make_claim("rate", "96%"), (0.934, 0.907, 0.956), "reproduced"),
        (make_claim("rate", "96%", counts="563/586"), (0.934, 0.907, 0.956), "not reproduced"),  # 96.08%
        (make_claim("rate", "95%", counts="9/10 and 1/1"), (0.93, 0.91, 0.9499), "not reproduced"),  # their mean: 0.95
        (make_claim("best-of", "96.9%", counts="94/97"), (0.94, 0.92, 94 / 97), "reproduced"),
        (make_claim("choice", "4"), (0.52,), "reproduced"),
        (make_claim("choice", "4"), (0.5,), "inconclusive"),
        (make_claim("choice", "4"), (0.05,), "inconclusive"),
        (make_claim("choice", "4"), (0.04,), "not reproduced"),
        (make_claim("goal", "94.6%"), (0.959, 0.939, 0.976), "met"),
        (make_claim("goal", "2", "lower"), (2.4,), "missed"),
    ],
)
def test_judge_claim_applies_the_rule_of_the_claim_kind(claim, estimate, expected):
    assert judge_claim(claim, Estimate(*estimate))[0] == expected


@pytest.mark.parametrize(
    ("printed", "verdict", "position", "reaching_count"),
    [
        ("85.1%", "exceeded", "below", 5),
        ("85.2%", "reproduced", "inside", 5),
        ("91.0%", "reproduced", "inside", 2),
        ("94.8%", "reproduced", "inside", 0),
        ("94.9%", "not reproduced", "above", 0),
    ],
)
def test_rate_is_judged_by_the_prediction_interval(printed, verdict, position, reaching_count):
    finding = compute_finding(make_claim("rate", printed), make_runs(ACCURACIES))
    assert finding.verdict == verdict
    assert finding.reason == f"The published value is {position} the 95% prediction interval."
    assert finding.seeds_reaching == reaching_count
    assert json.loads(finding.seed_values) == ACCURACIES


def test_lower_values_reach_a_claim_where_lower_is_better():
    assert make_claim("rate", "0.10", "lower").count_reaching([0.05, 0.104, 0.106]) == 2


def test_interval_width_is_taken_before_clipping():
    # The mean is 0.98 and s = 0.02, so the interval is 0.98 ± 0.0608: 12.2 points wide, and 8.1 after clipping.
    finding = compute_finding(make_claim("rate", "97.0%"), make_runs([0.96, 0.96, 0.98, 1, 1]))
    assert (finding.low, finding.high) == pytest.approx((0.919171, 1), abs=1e-6)
    assert finding.verdict == "inconclusive"
    assert "12.2 points wide before clipping" in finding.reason


@pytest.mark.parametrize("kind", ["rate", "best-of", "goal", "bound"])
@pytest.mark.parametrize("seed_count", [1, 4])
def test_fewer_than_five_seeds_give_values_and_no_verdict(kind, seed_count):
    finding = compute_finding(make_claim(kind, "99.0%"), make_runs(ACCURACIES[:seed_count]))
    assert finding.verdict == "not tested"
    assert finding.reason == f"A verdict needs at least 5 seeds, and these results have {seed_count}."
    assert finding[["low", "high"]].isna().all()
    assert json.loads(finding.seed_values) == ACCURACIES[:seed_count]


def test_missing_or_withheld_results_are_not_tested():
    runs = make_runs(ACCURACIES)
    withheld = compute_finding(make_claim("rate", "90%"), runs, withheld="Demo.")
    assert withheld[["ours", "verdict", "reason"]].tolist() == [pytest.approx(0.9), "not tested", "Demo."]
    assert compute_finding(make_claim("statement", "robust", metric=""), runs, {"c": 1.0}).verdict == "not tested"
    missing = compute_finding(make_claim("rate", "90%", model="other"), runs, {"c": "No weights."})
    assert missing[["verdict", "reason"]].tolist() == ["not tested", "No weights."]
    with pytest.raises(ValueError, match="typo"):
        compute_finding(make_claim("rate", "90%"), runs, {"typo": 1})


@pytest.mark.parametrize(
    ("printed", "variations", "verdict", "expected_text"),
    [
        ("96.0%", {"batch": HIGH_ACCURACIES}, "depends on settings", "batch (93.6% to 98.4%, 3 of 5 seeds reach it)"),
        ("96.0%", {"batch": ACCURACIES}, "not reproduced", "Not reproduced with: the assumed settings (85.2%"),
        ("96.0%", {"batch": ACCURACIES, "rate": HIGH_ACCURACIES}, "not reproduced", "; batch ("),  # off the grid
        ("96.0%", {}, "inconclusive", "1 of the 2 usual settings"),
        ("96.0%", {"batch": ACCURACIES[:4]}, "inconclusive", "1 of the 2 usual settings"),
        ("90.0%", {}, "reproduced", "1 of the 2 usual settings"),
    ],
)
def test_not_reproduced_needs_every_setting_of_the_grid(printed, variations, verdict, expected_text):
    runs, grid = make_grid_runs(variations)
    finding = compute_finding(make_claim("rate", printed), runs, grid=grid, remarks={"m": "A remark."})
    assert finding.verdict == verdict
    assert expected_text in finding.reason
    assert finding.reason.endswith("A remark.")


@pytest.mark.parametrize(
    ("printed", "released_accuracy", "seed_count", "verdict", "expected_text"),
    [
        ("97.0%", 0.97, 5, "reproduced", "scores 97.0%, above the 95% prediction interval"),
        ("97%", 0.9675, 5, "reproduced", "matches the published value"),
        ("97.0%", 0.97, 1, "reproduced", "scores 97.0%."),
        ("94.0%", 0.9, 5, "not reproduced", "scores 90.0%, inside the 95% prediction interval"),
        ("94.0%", 0.8, 5, "not reproduced", "scores 80.0%, below the 95% prediction interval"),
        ("92.0%", 0.8, 5, "reproduced", "The published value is inside"),  # one rerun reaches it
        ("94.0%", 0.96, 5, "reproduced", "The published value is inside"),  # the released model is better
        ("94.0%", 0.8, 4, "not tested", "scores 80.0%."),
    ],
)
def test_released_model_rule(printed, released_accuracy, seed_count, verdict, expected_text):
    predictions = pd.concat([make_runs(ACCURACIES[:seed_count]), make_run(released_accuracy, model="released")])
    finding = compute_finding(make_claim("rate", printed, released_model="released"), predictions)
    assert finding.verdict == verdict
    assert expected_text in finding.reason
    assert ("may have evaluated another model" in finding.reason) == (verdict == "not reproduced")
    assert finding.seeds == seed_count


@pytest.mark.parametrize(
    ("variations", "expected"),
    [
        ({}, "inconclusive"),
        ({"batch": ACCURACIES}, "not reproduced"),
        ({"batch": HIGH_ACCURACIES}, "depends on settings"),
    ],
)
def test_released_model_rule_considers_every_setting_of_the_grid(variations, expected):
    runs, grid = make_grid_runs(variations)
    predictions = pd.concat([runs, make_run(0.8, model="released")])
    claim = make_claim("rate", "96.0%", released_model="released")
    assert compute_finding(claim, predictions, grid=grid).verdict == expected


def test_released_model_needs_no_reruns_to_match_but_is_subject_to_withholding():
    claim, predictions = make_claim("rate", "97.0%", released_model="released"), make_run(0.97, model="released")
    assert compute_finding(claim, predictions).verdict == "reproduced"
    assert compute_finding(claim, predictions, withheld="Demo.").verdict == "not tested"


def test_missing_released_model_is_reported():
    finding = compute_finding(make_claim("rate", "94.0%", released_model="released"), make_runs(ACCURACIES))
    assert finding.verdict == "reproduced"
    assert finding.reason.endswith("The authors' released model was not scored.")


def test_released_model_with_several_runs_is_rejected():
    with pytest.raises(InputError, match="'released' must have one run, but has 2"):
        compute_finding(make_claim("rate", "94.0%", released_model="released"), make_runs([0.9, 0.8], model="released"))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"kind": "guess"}, "kind must be"),
        ({"printed": "high"}, "not a number"),
        ({"kind": "bound", "better": ""}, "better must be"),
        ({"metric": "acuracy"}, "metric must be one of accuracy, .* not 'acuracy'"),
        ({"kind": "informational", "metric": "recall"}, "not 'recall'"),
        ({"metric": "errors"}, "not 'errors'"),
        ({"released_model": "m"}, "released_model must differ"),
    ],
)
def test_malformed_claim_is_rejected(fields, message):
    with pytest.raises(InputError, match=f"Claim 'c': .*{message}"):
        make_claim(**{"kind": "rate", "printed": "90%"} | fields)


def test_metrics_of_one_confusion_matrix_count_once_per_verdict():
    claims = [make_claim("rate", "99.0%", name=metric, metric=metric) for metric in ("accuracy", "f1", "mcc", "auc")]
    claims.append(make_claim("rate", "90.0%", name="recall", metric="sensitivity"))
    claims.append(make_claim("rate", "99.0%", name="other accuracy", model="other"))
    predictions = pd.concat([make_runs(ACCURACIES), make_runs(ACCURACIES, model="other")])
    findings = compute_findings(claims, predictions, {})
    assert (findings.verdict == "not reproduced").sum() == 5
    assert format_verdict_counts(claims, findings) == "1 reproduced, 3 not reproduced"  # two matrices and the AUC
    assert COUNTING_RULE in format_verdict_summary(claims, findings)


@pytest.mark.parametrize(
    ("accuracies", "expected"),
    [([0.9], "0 of 1 reach it: 90.0%"), ([0.92, 0.9, 0.91, 0.9], "2 of 4 reach it: 90.0% (2 times), 91.0%, 92.0%")],
)
def test_verdict_row_shows_the_stored_seed_values(tmp_path, accuracies, expected):
    claims = [make_claim("rate", "91.0%")]
    write_csv(compute_findings(claims, make_runs(accuracies), {}), tmp_path / "findings.csv")
    assert build_verdict_table(claims, read_csv(tmp_path / "findings.csv")).Seeds.tolist() == [expected]


@pytest.mark.parametrize(("accuracy", "expected"), [(0.86, "yes"), (0.85, "no"), (0.95, "no")])
def test_single_run_is_compared_with_the_reference_interval(accuracy, expected):
    claims = [make_claim("rate", "96.0%")]
    reference = compute_findings(claims, make_runs(ACCURACIES), {})
    table = build_reference_table(claims, compute_findings(claims, make_run(accuracy), {}), reference)
    assert table.iloc[0].tolist() == ["c", f"{accuracy:.1%}", "90.0% (85.2% to 94.8%)", expected, "not reproduced"]


def test_findings_of_an_earlier_release_are_shown():
    claims = [make_claim("rate", "90.38%", name="Accuracy")]
    findings = read_csv(Path(__file__).parent / "fixtures/0.3.0/report/findings.csv")
    assert "| Accuracy | 90.38% | 93.18% (86.65% to 96.89%) | not tested |" in format_verdict_tables(claims, findings)
    assert build_verdict_table(claims, findings.assign(seeds=3)).Seeds.tolist() == ["3"]
    assert build_reference_table(claims, findings, findings).Inside.tolist() == ["yes"]
