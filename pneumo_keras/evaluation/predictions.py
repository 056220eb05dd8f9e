"""The table of per-image predictions, from which every reported score is computed."""

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from pneumo_keras.storage.csv_io import round_probability

RUN_COLUMNS = ["model", "split", "seed"]
PREDICTION_COLUMNS = [*RUN_COLUMNS, "subset", "image", "patient", "label", "probability", "prediction"]
MODEL_COLUMNS = [*RUN_COLUMNS, "parameters", "file_bytes", "threshold", "training_seconds", "latency_ms"]


def build_prediction_table(
    images: pd.DataFrame, probabilities: ArrayLike, threshold: float = 0.5, **identity: object
) -> pd.DataFrame:
    """Return the prediction table of one run, with the columns `PREDICTION_COLUMNS`.

    Args:
        images: Rows of a manifest, with the columns `image`, `patient` and `label`.
        probabilities: The probability of pneumonia for each image, of shape (images,).
        threshold: The probability from which `prediction` is 1.
        **identity: The values of the columns `model`, `split`, `seed` and `subset`.
    """
    probability = np.array([round_probability(value) for value in np.asarray(probabilities, float).tolist()])
    table = images[["image", "patient", "label"]].assign(
        probability=probability, prediction=(probability >= threshold).astype(int), **identity
    )
    return table[PREDICTION_COLUMNS].reset_index(drop=True)
