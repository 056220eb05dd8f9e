"""Constructed prediction tables with known scores."""

import numpy as np
import pandas as pd

from pneumo_keras.evaluation import build_prediction_table


def make_predictions(labels, probabilities, model="m", seed=0, patients=None):
    names = [f"{index}.png" for index in range(len(labels))]
    images = pd.DataFrame({"image": names, "patient": names if patients is None else patients, "label": labels})
    return build_prediction_table(images, probabilities, model=model, split="s", seed=seed, subset="test")


def make_run(accuracy, image_count=400, **options):
    """Return one run on balanced classes, whose first images are the correct ones."""
    labels = np.arange(image_count) % 2
    is_correct = np.arange(image_count) < round(accuracy * image_count)
    return make_predictions(labels, np.where(is_correct, labels, 1 - labels), **options)


def make_runs(accuracies, **options):
    return pd.concat(make_run(accuracy, seed=seed, **options) for seed, accuracy in enumerate(accuracies))
