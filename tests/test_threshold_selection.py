"""The decision threshold of `pneumo train`."""

import re
from dataclasses import replace

import numpy as np
import pytest
from scipy.special import expit
from tiny import create_tiny_job

from pneumo_keras.bundles import threshold_selection
from pneumo_keras.bundles.threshold_selection import (
    apply_threshold_rule,
    compute_midpoint_threshold,
    make_threshold_folds,
)
from pneumo_keras.messages import InputError


def test_midpoint_weights_classes_equally():
    labels = np.array([0, 0, 0, 1])
    assert compute_midpoint_threshold(labels, np.array([0.1, 0.2, 0.3, 0.9])) == pytest.approx(0.55)


@pytest.mark.parametrize("seed", range(5))
def test_midpoint_is_near_optimal_threshold_despite_one_low_positive(seed):
    labels = np.repeat([0, 1], [220, 130])
    log_odds = np.random.RandomState(seed).normal(np.where(labels, 2, -2), 2)  # calibrated, so 0.5 is optimal
    log_odds[-1] = -10
    assert compute_midpoint_threshold(labels, expit(log_odds)) == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize("seed", range(5))
def test_folds_hold_out_each_patient_once_and_exclude_test_set(seed):
    job = create_tiny_job(seed=seed)
    groups = job.dataset.manifest.group
    expected_rows = sorted([*job.split.train, *job.split.validation])
    held_out_rows = []
    for fold in make_threshold_folds(job):
        assert sorted([*fold.train, *fold.test]) == expected_rows
        assert set(groups[fold.train]).isdisjoint(groups[fold.test])
        assert set(fold.validation) < set(fold.test)
        held_out_rows += fold.test.tolist()
    assert sorted(held_out_rows) == expected_rows


@pytest.mark.parametrize("patients_per_class", [2, 3, 40])
def test_every_subset_of_a_fold_has_both_classes(patients_per_class):
    job = create_tiny_job()
    manifest = job.dataset.manifest
    rows = manifest.drop_duplicates("group").groupby("label").head(patients_per_class).index.to_numpy()
    for fold in make_threshold_folds(replace(job, split=replace(job.split, train=rows[1:], validation=rows[:1]))):
        assert [manifest.label[subset].nunique() for subset in fold.subsets.values()] == [2, 2, 2]


def test_class_with_one_patient_raises_input_error():
    job = create_tiny_job()
    manifest = job.dataset.manifest
    manifest = manifest.assign(group=manifest.group.where(manifest.label == 0, manifest.group.max()))
    with pytest.raises(InputError, match="Too few patients to select a threshold"):
        apply_threshold_rule(replace(job, dataset=replace(job.dataset, manifest=manifest)), is_fine_tuning=False)


@pytest.mark.parametrize(
    ("missing_count", "is_fine_tuning", "expected_rule", "is_recipe_kept"),
    [
        (1, False, "out-of-fold predictions", False),
        (1, True, "out-of-fold predictions", False),
        (0, True, "mean probabilities in [0-9]+ validation images", False),
        (0, False, "robust-cnn study", True),
    ],
)
def test_rule_depends_on_smaller_validation_class(
    monkeypatch, missing_count, is_fine_tuning, expected_rule, is_recipe_kept
):
    job = create_tiny_job()
    smaller_class_count = job.dataset.manifest.label[job.split.validation].value_counts().min()
    monkeypatch.setattr(threshold_selection, "MIN_IMAGES_PER_CLASS", smaller_class_count + missing_count)
    new_job, rule = apply_threshold_rule(job, is_fine_tuning)
    assert re.search(expected_rule, rule)
    assert (new_job.recipe is job.recipe) == is_recipe_kept
