"""Generate seeded synthetic radiographs with the Kermany dataset's layout and file names, for demos and tests."""

from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from pneumo_keras.storage.cache import ensure_cached_directory
from pneumo_keras.storage.hashing import compute_hash

VERSION = 1  # part of the cache key
IMAGE_COUNTS = {
    "train": {"normal": 72, "viral": 48, "bacterial": 72},
    "val": {"normal": 4, "viral": 2, "bacterial": 2},
    "test": {"normal": 60, "viral": 52, "bacterial": 20},
}
FILE_NAME_FORMATS = {
    "normal": "IM-{patient:04}-{image:04}.jpeg",
    "viral": "person{patient}_virus_{image}.jpeg",
    "bacterial": "person{patient}_bacteria_{image}.jpeg",
}
# The count, radius and maximum density of the opacities.
OPACITY_PARAMETERS = {"normal": (0, 0, 0), "viral": (5, 0.17, 0.3), "bacterial": (1, 0.33, 0.5)}
NEW_PATIENT_PROBABILITY = 0.7
# Identifies the generated file names, labels and splits. File checksums would depend on the JPEG encoder.
LISTING_HASH = "5cbb352c24c06e86fd05e454"


def generate_radiograph(etiology: str, random_state: np.random.RandomState) -> Image.Image:
    """Draw a chest with lungs and ribs. A "bacterial" case has one dense opacity, and a "viral" one five faint ones."""
    min_width, max_width = (200, 320) if etiology == "normal" else (160, 280)
    width = int(random_state.uniform(min_width, max_width))
    height = int(width * random_state.uniform(0.7, 0.95))
    y, x = np.ogrid[-1 : 1 : height * 1j, -1 : 1 : width * 1j]
    x = x * random_state.uniform(0.92, 1.08) + random_state.uniform(-0.05, 0.05)
    y = y * random_state.uniform(0.92, 1.08) + random_state.uniform(-0.05, 0.05)

    def draw_ellipse(
        center_x: float, center_y: float, radius_x: float, radius_y: float, sharpness: float = 4
    ) -> np.ndarray:
        squared_distance = ((x - center_x) / radius_x) ** 2 + ((y - center_y) / radius_y) ** 2
        return np.exp(-(squared_distance**sharpness))

    torso = draw_ellipse(0, 0.15, 0.88, 1.3)
    lungs = draw_ellipse(-0.4, -0.05, 0.3, 0.66) + draw_ellipse(0.4, -0.05, 0.3, 0.66)
    heart = draw_ellipse(0.15, 0.3, 0.24, 0.28)
    ribs = np.cos(random_state.uniform(20, 26) * (y - 0.5 * x**2)).clip(0)
    pixels = 0.08 + 0.62 * torso - lungs * (0.46 - 0.1 * ribs) + 0.3 * lungs * heart

    opacity_count, radius, max_density = OPACITY_PARAMETERS[etiology]
    density = max_density * random_state.uniform(0.3, 1)  # faint cases give a model some errors to analyze
    for _ in range(opacity_count):
        center_x = random_state.choice([-0.4, 0.4])
        center_y = random_state.uniform(-0.45, 0.35)
        pixels += density * lungs * draw_ellipse(center_x, center_y, radius, radius, sharpness=1)
    pixels = pixels * random_state.uniform(0.9, 1.1) + random_state.normal(0, 0.015, pixels.shape)
    return Image.fromarray((255 * pixels.clip(0, 1)).astype(np.uint8))


def write_synthetic_dataset(root: Path, seed: int = 0) -> None:
    """Write the images of `IMAGE_COUNTS` to split and class directories under `root`."""
    random_state = np.random.RandomState(seed)
    patient_number = 0
    for split, count_by_etiology in IMAGE_COUNTS.items():
        for etiology, image_count in count_by_etiology.items():
            directory = root / split / ("NORMAL" if etiology == "normal" else "PNEUMONIA")
            directory.mkdir(parents=True, exist_ok=True)
            for image_number in range(1, image_count + 1):
                if image_number == 1 or random_state.rand() < NEW_PATIENT_PROBABILITY:
                    patient_number += 1
                is_duplicate = split == "train" and image_number == 2  # the Kermany dataset has duplicates too
                if not is_duplicate:
                    image = generate_radiograph(etiology, random_state)
                file_name = FILE_NAME_FORMATS[etiology].format(patient=patient_number, image=image_number)
                image.save(directory / file_name, quality=90)


def ensure_synthetic_dataset() -> Path:
    """Return the cached directory of the synthetic dataset, generating it if necessary."""
    return ensure_cached_directory(f"demo/{compute_hash(VERSION)}", write_synthetic_dataset)


def is_synthetic_dataset(manifest: pd.DataFrame) -> bool:
    """Return whether `manifest` has exactly the file names, labels and splits of the synthetic dataset."""
    return compute_hash(manifest[["image", "label", "folder"]].to_numpy().tolist()) == LISTING_HASH
