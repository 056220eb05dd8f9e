"""Select the decision threshold of `pneumo train` from held-out predictions, without the test set."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
from sklearn.model_selection import StratifiedGroupKFold

from pneumo_keras.bundles.preprocessing import preprocess_file, stack_pixels
from pneumo_keras.data import Split
from pneumo_keras.data.images import read_files
from pneumo_keras.messages import InputError
from pneumo_keras.training import Job, Run, fit
from pneumo_keras.training.inference import predict_rows

MIN_IMAGES_PER_CLASS = 100  # a smaller validation set is replaced by cross-validation
FOLD_COUNT = 2  # together, the folds cost about as much as one more training run
FOLD_VALIDATION_STRIDE = 10  # `fit` scores the validation set after every epoch, so it is kept small


def apply_threshold_rule(job: Job, is_fine_tuning: bool) -> tuple[Job, str]:
    """Return `job` with the threshold rule that suits its data, and a description of that rule.

    The recipe's own rule fixes the sensitivity. It is kept only for a new model with a large validation
    set, because it depends on the few lowest positives, and gives up specificity where the classes overlap.

    Raises:
        InputError: If cross-validation is needed and there are too few patients for it.
    """
    select_threshold: Callable[[Run], float]
    labels = job.dataset.manifest.label.to_numpy()
    validation_count = len(job.split.validation)
    if np.bincount(labels[job.split.validation]).min() < MIN_IMAGES_PER_CLASS:
        folds = make_threshold_folds(job)
        select_threshold = partial(_select_out_of_fold_threshold, job, folds)
        source = f"{len(job.split.train) + validation_count:,} out-of-fold predictions ({FOLD_COUNT} folds by patient)"
    elif is_fine_tuning:
        select_threshold = _select_validation_threshold
        source = f"{validation_count:,} validation images"
    else:
        return job, f"selected by the rule of the robust-cnn study from {validation_count:,} validation images"
    job = replace(job, recipe=replace(job.recipe, threshold=select_threshold))
    return job, f"the midpoint between the two classes' mean probabilities in {source}"


def compute_midpoint_threshold(labels: np.ndarray, probabilities: np.ndarray) -> float:
    """Return the midpoint between the mean probabilities of the two classes.

    For a model that is calibrated to equally weighted classes, this maximizes the expected balanced accuracy. Every
    image contributes to it, so it varies less between samples than a quantile or the best point of the ROC curve.
    """
    return float(probabilities[labels == 0].mean() + probabilities[labels == 1].mean()) / 2


def make_threshold_folds(job: Job) -> list[Split]:
    """Divide the training and validation images by patient. A fold's validation set is part of its test set."""
    rows = np.union1d(job.split.train, job.split.validation)
    manifest = job.dataset.manifest.iloc[rows]
    splitter = StratifiedGroupKFold(FOLD_COUNT, shuffle=True, random_state=job.split.seed)
    folds = []
    for train, held_out in splitter.split(rows, manifest.label, manifest.group):
        if manifest.label.iloc[train].nunique() < 2:
            raise InputError(
                f"Too few patients to select a threshold: one of {FOLD_COUNT} cross-validation folds would lack a "
                "class. Add patients of the smaller class."
            )
        index_in_class = manifest.iloc[held_out].groupby("label").cumcount()
        validation = held_out[index_in_class % FOLD_VALIDATION_STRIDE == 0]
        folds.append(Split("grouped", job.split.seed, rows[train], rows[validation], rows[held_out]))
    return folds


def _select_validation_threshold(run: Run) -> float:
    return compute_midpoint_threshold(*_predict_trimmed_images(run, run.split.validation))


def _select_out_of_fold_threshold(job: Job, folds: list[Split], _run: Run) -> float:
    recipe = replace(job.recipe, threshold=0.5)  # a fold's own threshold is not used
    predictions = []
    for number, fold in enumerate(folds, start=1):
        fold_run = fit(replace(job, name=f"{job.name}, fold {number} of {len(folds)}", recipe=recipe, split=fold))
        predictions.append(_predict_trimmed_images(fold_run, fold.test))
    labels, probabilities = map(np.concatenate, zip(*predictions, strict=True))
    return compute_midpoint_threshold(labels, probabilities)


def _predict_trimmed_images(run: Run, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the labels and probabilities of `rows`, which are preprocessed as a bundle does."""
    dataset = run.dataset.subset(rows)
    preprocess = partial(preprocess_file, image_size=run.model.input_shape[1], resize=run.resize)
    pixels = stack_pixels(list(read_files(preprocess, dataset.paths)))
    return dataset.manifest.label.to_numpy(), predict_rows(run.model, pixels, np.arange(len(pixels)))
