"""The EfficientNet notebook's augmentation and corruptions have the magnitudes that it states."""

import numpy as np
import pandas as pd
import pytest
from scipy import ndimage

from pneumo_keras.studies import find_study
from pneumo_keras.training.backbones.views import iterate_view_chunks


@pytest.fixture(scope="module")
def definitions():
    return find_study("efficientnet").load_definitions(image_size=32)


def apply_view(view, images, view_seed=0):
    return np.concatenate(list(iterate_view_chunks(images, view, 1, view_seed)))[..., 0]


def make_marker_images(image_count, image_size=101):
    """Return images with a bright marker left of the center, and a dimmer one equally far to the right."""
    y, x = np.indices((image_size, image_size)) - image_size // 2
    left_marker = 250 * np.exp(-(y**2 + (x + 25) ** 2) / 8)
    right_marker = 150 * np.exp(-(y**2 + (x - 25) ** 2) / 8)
    image = (left_marker + right_marker).round().astype("uint8")
    return np.repeat(image[None], image_count, axis=0)


def measure_transform(image):
    """Return a marker image's rotation in degrees, its shifts as fractions of its size, and whether it is flipped."""
    components, component_count = ndimage.label(image > 5)
    assert component_count == 2
    centers = np.array(ndimage.center_of_mass(image, components, [1, 2]))
    left, right = sorted(centers, key=lambda center: center[1])
    shift_y, shift_x = ((left + right) / 2 - len(image) // 2) / len(image)
    left_brightness = image[tuple(left.round().astype(int))]
    right_brightness = image[tuple(right.round().astype(int))]
    return {
        "angle": np.degrees(np.arctan2(*(right - left))),
        "shift_x": shift_x,
        "shift_y": shift_y,
        "is_flipped": left_brightness < right_brightness,
    }


def test_augmentation_covers_stated_rotation_shift_and_flip_ranges(definitions):
    images = apply_view(definitions["augment_images"], make_marker_images(256))
    transforms = pd.DataFrame([measure_transform(image) for image in images])
    assert (transforms.angle.min(), transforms.angle.max()) == pytest.approx((-5, 5), abs=0.3)
    for shifts in (transforms.shift_x, transforms.shift_y):
        assert (shifts.min(), shifts.max()) == pytest.approx((-0.1, 0.1), abs=0.008)
    assert transforms.is_flipped.mean() == pytest.approx(0.5, abs=0.1)
    assert transforms.angle.is_unique


def test_shear_is_in_degrees_and_symmetric():
    definitions = find_study("efficientnet").load_definitions(shear_degrees=11)
    assert definitions["build_augmentation"]().limits[3] == pytest.approx(np.radians(11))

    def shear_images(images):
        return definitions["RandomAffine"](rotation_degrees=0, shift_fraction=0, shear_degrees=11)(images)

    vertical_markers = make_marker_images(128).transpose(0, 2, 1)
    angles = [measure_transform(image.T)["angle"] for image in apply_view(shear_images, vertical_markers)]
    assert (min(angles), max(angles)) == pytest.approx((-11, 11), abs=0.8)


def test_augmented_view_is_determined_by_its_seed(definitions):
    images = make_marker_images(4)
    first, repeated, reseeded = (apply_view(definitions["augment_images"], images, seed) for seed in (0, 0, 1))
    np.testing.assert_array_equal(first, repeated)
    assert np.abs(first - reseeded).max(axis=(1, 2)).min() > 50


def test_corruptions_have_stated_magnitudes(definitions):
    images = make_marker_images(2)

    def corrupt_images(name):
        return apply_view(definitions["CORRUPTIONS"][name], images)

    angle = measure_transform(corrupt_images("rotation by 15 degrees")[0])["angle"]
    assert abs(angle) == pytest.approx(15, abs=0.2)

    assert corrupt_images("20% less contrast").std() == pytest.approx(0.8 * images.std(), rel=1e-3)

    expected_blurred = ndimage.gaussian_filter(images.astype(float), (0, 1.5, 1.5))
    np.testing.assert_allclose(corrupt_images("blur of 1.5 px"), expected_blurred, atol=1)

    mild_jpeg_error = np.abs(corrupt_images("JPEG quality 50") - images).mean()
    strong_jpeg_error = np.abs(corrupt_images("JPEG quality 15") - images).mean()
    assert 0 < mild_jpeg_error < strong_jpeg_error < 3
