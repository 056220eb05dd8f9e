"""Measure the shipped model's rejection rates through `predict`, on images that its OOD detector was not fitted on."""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image, ImageOps

from pneumo_keras import predict
from pneumo_keras.bundles import corruptions
from pneumo_keras.bundles.bundle import Bundle
from pneumo_keras.data import load_dataset, read_image
from pneumo_keras.storage.csv_io import write_csv

Row = dict[str, object]

# The keys are stored in the `images` column of scope.csv.
BENIGN_TRANSFORMS: dict[str, corruptions.Transform] = {
    "with a border of any shade": corruptions.add_border,
    "padded to a square": lambda image, _: ImageOps.pad(image, (max(image.size),) * 2),
    "with a corner marker": corruptions.add_marker,
    "saved again as JPEG": corruptions.compress_jpeg,
}
CORRUPTIONS: dict[str, corruptions.Transform] = {
    "partial": corruptions.crop_partially,
    "turned": corruptions.rotate_randomly,
    "inverted": corruptions.invert_gray_levels,
    "shrunk to 28 px": lambda image, _: image.resize((28, 28), Image.Resampling.BILINEAR),
    "shrunk to 28 px and enlarged": lambda image, _: image.resize((28, 28)).resize(image.size),
    "as masks": corruptions.binarize_image,
}


def summarize_rejections(description: str, predictions: pd.DataFrame, should_reject: bool) -> Row:
    """Print the rejection rate of `predictions`, and return it as a row of scope.csv."""
    rejection_rate = predictions.note.str.startswith("out of scope").mean()
    print(f"{description}: {rejection_rate:.1%} rejected")
    return {
        "images": description,
        "should_be": "declined" if should_reject else "answered",
        "count": len(predictions),
        "declined": rejection_rate,
    }


def measure_transformed_images(paths: list[Path], directory: Path) -> Iterator[Row]:
    """Yield a row for each transform of the images at `paths`, which are written to `directory`."""
    images = [ImageOps.contain(Image.fromarray(read_image(path)), (640, 640)) for path in paths]
    output_paths = [directory / f"{index}.bmp" for index in range(len(images))]

    def predict_transformed(transform: corruptions.Transform, **options: Path) -> pd.DataFrame:
        generator = np.random.RandomState(0)
        for image, path in zip(images, output_paths, strict=True):
            transform(image, generator).save(path)
        return predict(*output_paths, **options)

    overlay_directory = directory / "overlays"
    original_classes = predict_transformed(lambda image, _: image, heatmaps=overlay_directory).prediction.dropna()
    for name, transform in BENIGN_TRANSFORMS.items():
        predictions = predict_transformed(transform)
        agreement = (predictions.prediction[original_classes.index] == original_classes).fillna(False).mean()
        yield summarize_rejections(f"test images {name}", predictions, should_reject=False) | {"same_answer": agreement}
    for name, transform in CORRUPTIONS.items():
        yield summarize_rejections(f"test images, {name}", predict_transformed(transform), should_reject=True)
    yield summarize_rejections("test images, as heat-map overlays", predict(overlay_directory), should_reject=True)


def list_test_paths(source: str) -> list[Path]:
    """Return the files of the official test set in `source`."""
    dataset = load_dataset(source)
    return [dataset.paths[row] for row in np.flatnonzero(dataset.manifest.folder == "test")]


def main() -> None:
    """Measure the rejection rates, and write them with the detector's threshold."""
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("data", "originals", "nih", "hannover"):
        parser.add_argument(f"--{name}", required=True, help="a directory of images")
    parser.add_argument("--out", type=Path, default=Path("papers/robust-cnn/scope.csv"))
    arguments = parser.parse_args()
    original_paths = list_test_paths(arguments.originals)
    resized_paths = list_test_paths(arguments.data)
    rows = [
        summarize_rejections("official test images, originals", predict(*original_paths), should_reject=False),
        summarize_rejections("official test images, resized copy", predict(*resized_paths), should_reject=False),
        summarize_rejections("NIH sample, mostly adults", predict(arguments.nih), should_reject=True),
        summarize_rejections("Hannover, a hospital never seen", predict(arguments.hannover), should_reject=True),
    ]
    with tempfile.TemporaryDirectory() as directory:
        rows += measure_transformed_images(original_paths, Path(directory))
    write_csv(pd.DataFrame(rows).assign(scope_limit=Bundle().max_ood_distance), arguments.out)


if __name__ == "__main__":
    main()
