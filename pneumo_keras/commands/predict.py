"""`pneumo predict`: score images with a bundle. The command imports none of TensorFlow, pandas and Jinja."""

import logging
import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, cast

import numpy as np
from PIL import Image

from pneumo_keras.bundles.bundle import Bundle
from pneumo_keras.bundles.image_files import expand_path, iterate_batches
from pneumo_keras.bundles.in_memory_images import InMemoryImage, create_in_memory_image
from pneumo_keras.bundles.preprocessing import PreprocessedImage
from pneumo_keras.commands.predict_output import (
    COLUMNS,
    HEAT_MAP_COLUMNS,
    NOT_SCORED_PREFIX,
    OUT_OF_SCOPE_PREFIX,
    Prediction,
)
from pneumo_keras.data.images import try_read_files
from pneumo_keras.messages import InputError
from pneumo_keras.storage.csv_io import round_probability

if TYPE_CHECKING:
    import pandas as pd

logger = logging.getLogger(__name__)

ImageArgument = str | Path | Image.Image | np.ndarray

MIN_PIXEL_RANGE = 4  # gray levels; an image with a smaller range is blank


def predict(
    *images: ImageArgument,
    model: str | Path | None = None,
    score_all: bool = False,
    heatmaps: str | Path | bool | None = None,
    threshold: float | None = None,
) -> "pd.DataFrame":
    """Predict the probability of pneumonia for images.

    Args:
        *images: Image files, directories to search recursively, PIL images and arrays. An array has the shape
            (height, width), or (height, width, channels) with 1, 3 (RGB) or 4 (RGBA) channels. Its values are scaled
            as those of a TIFF file with the same dtype.
        model: A bundle's directory. The default is the shipped model.
        score_all: Whether to also score images that are out of scope.
        heatmaps: A directory in which to write a Grad-CAM overlay for each scored image, or True to return them.
        threshold: A decision threshold that overrides the bundle's.

    Returns:
        A table with one row per image and the columns `image`, `probability`, `prediction` (1 for pneumonia) and
        `note`. An image that is unreadable, blank or out of scope has missing values and a `note` with the reason.
        A PIL image or an array is named `image-INDEX`, by its index in `images`.

        `heatmaps=True` adds three columns, which are None for an image that was not scored: `heatmap`, a 2D array in
        logits; `box`, the left, top, right and bottom of the region that it covers, as fractions of the image's size;
        and `overlay`, a PIL image.

    Raises:
        InputError: If an argument is not an image or a path, none of the paths exists, `model` is not a valid bundle,
            or `threshold` is not between 0 and 1.
    """
    import pandas as pd  # slow to import, and the command does not need it

    rows = predict_images(images, Bundle(model, threshold), score_all, heatmaps)
    columns = [*COLUMNS, *HEAT_MAP_COLUMNS] if heatmaps is True else COLUMNS
    table = pd.DataFrame(map(vars, rows), columns=columns, dtype=object)
    string_dtype = pd.StringDtype("python", na_value=np.nan)  # unlike PyArrow strings, accepts non-UTF-8 file names
    return table.astype({"image": string_dtype, "probability": float, "prediction": "Int64", "note": string_dtype})


def predict_images(
    images: Sequence[ImageArgument], bundle: Bundle, score_all: bool, heatmaps: str | Path | bool | None
) -> list[Prediction]:
    """Return the rows of `predict`, without pandas."""
    sources = _list_sources(images)
    if caveat := bundle.metadata["caveat"]:
        logger.warning(f"About this model: {caveat}.")
    explainer = None
    if heatmaps:
        from pneumo_keras.commands.predict_heat_maps import Explainer  # imports Keras

        output_directory = None if heatmaps is True else Path(heatmaps).expanduser()
        explainer = Explainer(bundle, output_directory, [source.name for source in sources])

    rows = [Prediction(str(source)) for source in sources]
    paths = cast(list[Path], sources)  # reading needs only `open`, which an InMemoryImage has too
    read_results = try_read_files(partial(_read_image, bundle=bundle), paths)
    for batch in iterate_batches(enumerate(read_results), len(rows), "Predicting"):
        images_by_index = {}
        for index, result in batch:
            if isinstance(result, PreprocessedImage):
                images_by_index[index] = result
            else:
                rows[index].note = f"{NOT_SCORED_PREFIX}{result}"
        if images_by_index:
            _score_batch(images_by_index, rows, bundle, score_all)
        if explainer:
            explainer.explain_batch(images_by_index, rows)
    if explainer:
        explainer.log_warnings(rows)
    return rows


def _list_sources(images: Sequence[ImageArgument]) -> list[Path | InMemoryImage]:
    """Return one source per row, in the order of `images`. A file that is listed twice gets one row."""
    if not images:
        raise InputError("predict needs at least one path, PIL image or array.")
    if all(isinstance(image, str | os.PathLike) and not Path(image).expanduser().exists() for image in images):
        raise InputError(f"No such file or directory: {', '.join(map(str, images))}")
    sources: list[Path | InMemoryImage] = []
    for index, image in enumerate(images):
        if isinstance(image, Image.Image | np.ndarray):
            sources.append(create_in_memory_image(image, f"image-{index}"))
        elif isinstance(image, str | os.PathLike):
            sources += expand_path(image)
        else:
            raise InputError(
                f"image-{index} must be a path, a PIL image or a NumPy array, not {type(image).__name__}. "
                "Unpack a sequence, as in predict(*images)."
            )
    return list(dict.fromkeys(sources))


def _read_image(path: Path, bundle: Bundle) -> PreprocessedImage:
    image = bundle.preprocess_file(path)
    if np.ptp(image.pixels) < MIN_PIXEL_RANGE:
        raise ValueError("blank image")
    return image


def _score_batch(
    images_by_index: dict[int, PreprocessedImage], rows: Sequence[Prediction], bundle: Bundle, score_all: bool
) -> None:
    """Fill in the rows at the indices of `images_by_index`."""
    probabilities, rejection_reasons = bundle.score_images(list(images_by_index.values()))
    for index, probability, reason in zip(images_by_index, probabilities, rejection_reasons, strict=True):
        row = rows[index]
        if reason:
            row.note = OUT_OF_SCOPE_PREFIX + bundle.describe_rejection(reason)
        if score_all or not reason:
            row.probability = round_probability(probability)
            row.prediction = int(row.probability >= bundle.threshold)
