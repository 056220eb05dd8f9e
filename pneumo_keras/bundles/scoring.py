"""Score a labelled dataset with a bundle."""

from functools import partial

import numpy as np
import pandas as pd

from pneumo_keras.bundles.bundle import Bundle
from pneumo_keras.bundles.image_files import iterate_batches
from pneumo_keras.bundles.perceptual_hashes import compute_perceptual_hashes, find_near_duplicates
from pneumo_keras.data import Dataset
from pneumo_keras.data.images import read_files
from pneumo_keras.evaluation import build_prediction_table


def score_dataset(bundle: Bundle, dataset: Dataset) -> pd.DataFrame:
    """Return the prediction table, with `out_of_scope` and `in_training` (0 or 1) and `rejection_reason`."""
    probabilities: list[float] = []
    reasons: list[str] = []
    is_in_training: list[bool] = []
    images = read_files(partial(bundle.preprocess_file, keep_untrimmed=True), dataset.paths)
    for batch in iterate_batches(images, len(dataset), "Evaluating"):
        batch_probabilities, batch_reasons = bundle.score_images(batch)
        probabilities.extend(batch_probabilities)
        reasons.extend(batch_reasons)
        is_in_training.extend(find_near_duplicates(compute_perceptual_hashes(batch), bundle.training_hashes))
    predictions = build_prediction_table(
        dataset.manifest,
        probabilities,
        bundle.threshold,
        model=bundle.name,
        split="given",
        seed=bundle.metadata["training"]["seed"],
        subset="test",
    )
    return predictions.assign(
        out_of_scope=[int(bool(reason)) for reason in reasons],
        in_training=np.array(is_in_training, int),
        rejection_reason=reasons,
    )
