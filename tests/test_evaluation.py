"""Metrics, weighted metrics and predictive values."""

import numpy as np
import pandas as pd
import pytest
from prediction_tables import make_predictions

from pneumo_keras.evaluation import score, score_groups
from pneumo_keras.evaluation.bootstrap import compute_weighted_scores
from pneumo_keras.evaluation.metrics import BOUNDED_METRICS
from pneumo_keras.evaluation.thresholds import build_threshold_table, compute_predictive_values


def make_repeated_predictions(labels, probabilities, counts):
    return make_predictions(np.repeat(labels, counts), np.repeat(probabilities, counts))


def test_metrics_match_known_confusion_matrix():
    predictions = make_repeated_predictions([0, 0, 1, 1], [0.1, 0.9, 0.1, 0.9], counts=[303, 14, 13, 842])
    expected = {
        "accuracy": 0.977,
        "f1": 0.9842,
        "f1_normal": 0.9573,
        "mcc": 0.9416,
        "kappa": 0.9416,
        "sensitivity": 842 / 855,
        "specificity": 303 / 317,
        "auc": (842 / 855 + 303 / 317) / 2,
        "calibration_error": (abs(31.6 - 13) + abs(770.4 - 842)) / 1172,
        "precision": 0.9836,
        "false_negatives": 13,
    }
    assert {metric: score(predictions, metric) for metric in expected} == pytest.approx(expected, abs=5e-5)


@pytest.mark.parametrize("seed", range(6))
def test_weighted_scores_match_scikit_learn(seed):
    rng = np.random.RandomState(seed)
    labels = rng.randint(0, 2, 80)
    probabilities = (0.3 * labels + rng.uniform(-0.1, 0.8, 80)).clip(0, 1).round(1 + seed % 3)  # rounding creates ties
    predictions = make_predictions(labels, probabilities)
    weights = rng.poisson(1, 80)
    scores = compute_weighted_scores(predictions, weights[None].astype(float), prior=np.zeros((4, 1))).iloc[0]
    repeated = predictions.loc[predictions.index.repeat(weights)].reset_index()
    assert scores.to_dict() == pytest.approx({metric: score(repeated, metric) for metric in BOUNDED_METRICS})


def test_prior_counts_as_images_at_extreme_probabilities():
    labels = [0, 0, 1, 1]
    probabilities = [0.2, 0.6, 0.4, 0.8]
    prior = np.array([[1], [2], [3], [4]])
    scores = compute_weighted_scores(make_predictions(labels, probabilities), np.ones((1, 4)), prior=prior).iloc[0]
    extended = make_repeated_predictions(labels * 2, [*probabilities, 0, 1, 0, 1], counts=[1, 1, 1, 1, 1, 2, 3, 4])
    for metric in ("accuracy", "auc", "pr_auc"):
        assert scores[metric] == pytest.approx(score(extended, metric))


def test_predictive_values_follow_bayes_rule_at_any_threshold():
    # At a threshold of 0.5, the sensitivity is 0.9 and the specificity is 0.8.
    predictions = make_repeated_predictions([0, 0, 1, 1], [0.1, 0.7, 0.1, 0.9], counts=[80, 20, 10, 90])
    ppv, npv = compute_predictive_values(predictions, prevalence=0.05).values()
    assert ppv.value == pytest.approx(0.045 / (0.045 + 0.19))
    assert ppv.low < ppv.value < ppv.high
    assert npv.value == pytest.approx(0.76 / (0.76 + 0.005))
    table = build_threshold_table(predictions, current_threshold=0.75, prevalence=0.05).set_index("threshold")
    assert table.loc[0.75].tolist() == pytest.approx([0.95, 0.9, 1, 1, 0.95 / 0.955])


@pytest.mark.parametrize("by", ["label", "prediction", "probability", "ward", ["ward", "label"]])
def test_groups_can_be_defined_by_any_column_and_include_missing_values(by):
    predictions = make_repeated_predictions([0, 0, 1, 1], [0.1, 0.9, 0.1, 0.9], counts=[3, 1, 2, 4])
    predictions["ward"] = ["a", None] * 5
    scores = score_groups(predictions, by, "errors")
    assert scores.drop(columns="errors").equals(pd.DataFrame(predictions[by]).drop_duplicates(ignore_index=True))
    assert scores.errors.sum() == 3


def test_recall_of_an_absent_class_is_nan():
    predictions = make_repeated_predictions([0, 0, 1, 1], [0.1, 0.9, 0.1, 0.9], counts=[3, 1, 2, 2])
    scores = score_groups(predictions, "label", "sensitivity", "specificity")
    np.testing.assert_array_equal(scores, [[0, np.nan, 0.75], [1, 0.5, np.nan]])


def test_empty_table_has_no_groups():
    scores = score_groups(make_predictions([0], [0.1])[:0], "model", "accuracy")
    assert scores.to_dict("list") == {"model": [], "accuracy": []}
