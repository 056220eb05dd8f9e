"""Compare recipes for robust-cnn on its hard validation set.

    python benchmarks/search.py --data PATH --out search.csv "" "epochs=24" "epochs=24 tone=0"

Each argument is one recipe: the notebook's parameters that differ from its defaults.
"""

import argparse
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image
from sklearn.metrics import roc_auc_score

from pneumo_keras.data import load_dataset, make_split
from pneumo_keras.data.sources import resolve_data_source
from pneumo_keras.evaluation import score
from pneumo_keras.evaluation.metrics import HEADLINE_METRICS
from pneumo_keras.storage.csv_io import write_csv
from pneumo_keras.studies.discovery import find_study
from pneumo_keras.studies.parameters import assign_parameters, parse_numbers
from pneumo_keras.studies.study import RUN_PARAMETERS
from pneumo_keras.training import Run, fit


def predict_flipped_crops(run: Run, view: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """Predict four samples of `view` of the validation images, flipped and center-cropped (test-time augmentation)."""

    def flip_and_crop(images: np.ndarray) -> np.ndarray:
        size = images.shape[1]
        crop_box = (size / 16, size / 16, size * 15 / 16, size * 15 / 16)
        flipped_images = [Image.fromarray(np.fliplr(pixels)) for pixels in view(images)]
        return np.array([image.resize((size, size), Image.Resampling.BICUBIC, crop_box) for image in flipped_images])

    dataset = run.get_images("validation")
    return np.concatenate([run.predict_probabilities(dataset, flip_and_crop, index) for index in range(4)])


def evaluate_recipe(data: str, recipe: str, seed: int, score_test: bool) -> dict[str, object]:
    """Train with the `NAME=VALUE` overrides in `recipe`, and return the parameters and the scores."""
    study = find_study("robust-cnn")
    dataset = load_dataset(data)
    overrides = dict(assignment.split("=") for assignment in recipe.split())
    definitions = study.load_definitions(data=data, **assign_parameters([study], overrides)[study.name])
    split = make_split(dataset, "official", seed)
    run = fit(definitions["make_job"](dataset, replace(split, test=split.validation)))
    labels, probabilities = definitions["predict_hard_validation"](run)
    augmented_probabilities = predict_flipped_crops(run, definitions["perturb_images"])
    parameters = {name: definitions[name] for name in study.defaults if name not in (*RUN_PARAMETERS, "compare_splits")}
    row = parameters | {
        "epochs": run.job.recipe.epochs,
        "image_size": run.model.input_shape[1],
        "seed": seed,
        "validation_auc": score(run.predictions.query("subset == 'validation'"), "auc"),
        "hard_auc": roc_auc_score(labels, probabilities),
        "hard_auc_averaged": roc_auc_score(labels, probabilities + augmented_probabilities),
        "hard_specificity": (probabilities[labels == 0] < run.threshold).mean(),
        "threshold": run.threshold,
        "trained_on": run.metadata["device"],
        "training_seconds": run.history.seconds.sum(),
    }
    if score_test:
        test_predictions = run.predict(dataset.subset(split.test), "test")
        row |= {f"test_{metric}": score(test_predictions, metric) for metric in HEADLINE_METRICS}
    return row


def main() -> None:
    """Evaluate each recipe with each seed, and rewrite the output file after every run."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recipes", nargs="+")
    parser.add_argument("--data")
    parser.add_argument("--seeds", default="0,1,2")
    parser.add_argument("--score-test", action="store_true", help="also score the test set, after selecting a recipe")
    parser.add_argument("--out", type=Path, required=True)
    arguments = parser.parse_args()
    rows = []
    for recipe in arguments.recipes:
        for seed in parse_numbers(seeds=arguments.seeds):
            rows.append(evaluate_recipe(resolve_data_source(arguments.data), recipe, seed, arguments.score_test))
            write_csv(pd.DataFrame(rows), arguments.out)


if __name__ == "__main__":
    main()
