"""The prediction interval, the patient bootstrap and paired differences."""

import numpy as np
import pandas as pd
import pytest
from prediction_tables import make_predictions, make_run, make_runs

from pneumo_keras.evaluation import (
    compute_bootstrap_difference,
    compute_bootstrap_intervals,
    compute_prediction_intervals,
    interval_table,
    paired_difference,
    plots,
)
from pneumo_keras.evaluation.intervals import compute_prediction_interval, compute_selection_interval
from pneumo_keras.reporting.model_ranking import format_model_tables


def compute_bootstrap_width(predictions):
    estimate = compute_bootstrap_intervals(predictions, ["accuracy"])["accuracy"]
    return estimate.high - estimate.low


def test_prediction_interval_matches_a_hand_computed_case():
    # s = 0.015811 and t(4) = 2.776445, so the half-width is 2.776445 * 0.015811 * sqrt(1.2) = 0.048089.
    estimate = compute_prediction_intervals(make_runs([0.88, 0.89, 0.9, 0.91, 0.92]), ["accuracy"])["accuracy"]
    assert estimate == pytest.approx((0.9, 0.851911, 0.948089), abs=1e-6)


def test_seed_deviation_is_at_least_one_image_of_the_smallest_test_set():
    # s = 1/200, so the half-width is 2.776445 * 0.005 * sqrt(1.2) = 0.015207.
    runs = pd.concat([make_runs([0.9] * 4), make_run(0.9, image_count=200, seed=4)])
    assert compute_prediction_intervals(runs, ["accuracy"])["accuracy"] == pytest.approx(
        (0.9, 0.884793, 0.915207), abs=1e-6
    )


def test_prediction_interval_is_clipped_to_the_metric_range():
    estimates = compute_prediction_intervals(make_runs([0, 0, 0.5, 1, 1]), ["accuracy", "mcc"])
    assert estimates == {"accuracy": (0.5, 0, 1), "mcc": (0, -1, 1)}


@pytest.mark.parametrize("seed_count", [1, 2, 4])
def test_fewer_than_five_seeds_give_no_interval(seed_count):
    table = interval_table(make_runs([0.9] * seed_count), ["split"])
    assert not table.accuracy[0].has_interval
    assert f"{table.accuracy[0]:.1%}" == "90.0%"
    assert not compute_selection_interval([0.9] * seed_count).has_interval


@pytest.mark.parametrize("seed_count", [5, 8, 10])
def test_prediction_interval_coverage_is_at_least_94_percent(seed_count):
    is_covered = []
    for *seed_values, next_value in np.random.RandomState(0).normal(0.9, 0.02, (10_000, seed_count + 1)):
        _, low, high = compute_prediction_interval(seed_values, image_count=624)
        is_covered.append(low <= next_value <= high)
    print(f"Coverage with {seed_count} seeds: {np.mean(is_covered):.1%}")
    assert 0.94 <= np.mean(is_covered) <= 0.96


def test_selection_interval_is_the_central_95_percent():
    assert compute_selection_interval(np.arange(201)) == (100, 5, 195)


def test_model_tables_show_an_interval_or_the_seed_values():
    predictions = pd.concat(
        [
            make_runs([0.88, 0.89, 0.9, 0.91, 0.92], model="five"),
            make_runs([0.82, 0.8], model="two"),
            make_run(0.7, model="one"),
        ]
    )
    assert format_model_tables(predictions)[0].splitlines()[2:] == [
        "| five | 90.0% (85.2 to 94.8), 5 seeds |",
        "| two | 81.0% (80.0, 82.0), 2 seeds |",
        "| one | 70.0%, 1 seed |",
    ]


def test_score_plot_accepts_estimates_without_intervals():
    figure = plots.score_intervals(interval_table(make_run(0.9), ["split", "model"]), "accuracy")
    assert figure.axes[0].get_xlim() == pytest.approx((0.88, 1.01))


def test_bootstrap_gives_the_binomial_width_and_repeated_patients_widen_it():
    binomial_width = 2 * 1.96 * (0.9 * 0.1 / 400) ** 0.5
    assert compute_bootstrap_width(make_run(0.9)) == pytest.approx(binomial_width, rel=0.1)
    clustered = make_run(0.9, patients=np.arange(400) // 4)
    assert compute_bootstrap_width(clustered) == pytest.approx(2 * binomial_width, rel=0.15)


def test_bootstrap_interval_of_a_run_without_errors_has_nonzero_width():
    assert 0.002 < compute_bootstrap_width(make_run(1)) < 0.02


@pytest.mark.parametrize("metric", ["auc", "pr_auc"])
@pytest.mark.parametrize(("image_count", "minimum", "maximum"), [(6, 0.2, 0.6), (20, 0.6, 0.9), (600, 0.96, 0.999)])
def test_perfect_ranking_gets_an_interval_that_narrows_with_the_image_count(metric, image_count, minimum, maximum):
    rows = make_predictions(np.repeat([0, 1], image_count // 2), np.linspace(0.1, 0.9, image_count))
    estimate = compute_bootstrap_intervals(rows, [metric])[metric]
    assert (estimate.value, estimate.high) == pytest.approx((1, 1))
    assert minimum < estimate.low < maximum


def test_bootstrap_difference_matches_images_by_name():
    value, low, high = compute_bootstrap_difference(make_run(0.7), make_run(0.67)[::-1], "accuracy")
    assert value == pytest.approx(0.03)
    assert 0 < low < value < high < 0.06  # an unpaired interval would contain zero


@pytest.mark.parametrize("compute_difference", [compute_bootstrap_difference, paired_difference])
def test_difference_rejects_other_images_or_labels(compute_difference):
    run, runs = make_run(0.7), make_runs([0.6, 0.7, 0.8])
    with pytest.raises(ValueError, match="same images"):
        compute_difference(run, run[1:], "accuracy")
    with pytest.raises(ValueError, match=r"labels of 400 images, such as 0\.png"):
        compute_difference(run, run.eval("label = 1 - label"), "accuracy")
    with pytest.raises(ValueError, match="Select the seeds"):
        compute_difference(run, runs.assign(image=runs.image + runs.seed.astype(str)), "accuracy")


@pytest.mark.parametrize(("first", "second"), [([0.9], [0.6]), ([0.9], [0.59, 0.6, 0.61]), ([0.89, 0.9, 0.91], [0.6])])
def test_paired_difference_of_a_single_run_is_never_significant(first, second):
    difference = paired_difference(make_runs(first), make_runs(second), "accuracy")
    assert difference.sign == 0
    assert difference.points == "+30.0 points"


@pytest.mark.parametrize(
    ("first", "second", "seed_half_width"),
    [
        ([0.9, 0.9, 0.9], [0.78, 0.8, 0.82], 0.049683),  # paired: t(2) * 0.02 / sqrt(3), with t(2) = 4.302653
        ([0.88, 0.9, 0.92], [0.78, 0.8, 0.82], 0.006210),  # paired, at the minimum deviation of 1/400
        ([0.88, 0.9, 0.92], [0.77, 0.81, 0.81, 0.81], 0.065724),  # unpaired: t(2) * sqrt(0.02²/3 + 0.02²/4)
    ],
)
def test_paired_difference_combines_seed_and_patient_half_widths(first, second, seed_half_width):
    first_runs, second_runs = make_runs(first), make_runs(second)
    bootstrap = compute_bootstrap_difference(first_runs, second_runs, "accuracy")
    low = 0.1 - np.hypot(seed_half_width, 0.1 - bootstrap.low)
    high = 0.1 + np.hypot(seed_half_width, bootstrap.high - 0.1)
    assert paired_difference(first_runs, second_runs, "accuracy") == pytest.approx((0.1, low, high), abs=1e-6)


@pytest.mark.parametrize(("metric", "maximum"), [("accuracy", 1), ("specificity", 1), ("auc", 1), ("mcc", 2)])
def test_paired_difference_is_clipped_to_the_largest_possible_difference(metric, maximum):
    # Accuracy differs by +0.3 and -0.3, so with one degree of freedom the half-width is 12.7 * 0.3 = 3.8.
    difference = paired_difference(make_runs([0.9, 0.6]), make_runs([0.6, 0.9]), metric)
    assert difference == pytest.approx((0, -maximum, maximum))
