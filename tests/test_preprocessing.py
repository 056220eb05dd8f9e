"""Border trimming and color detection."""

import numpy as np
import pytest
from PIL import Image, ImageOps

from pneumo_keras.bundles.preprocessing import PreprocessedImage, preprocess_file, stack_pixels
from pneumo_keras.data import read_image
from pneumo_keras.evaluation.plots import overlay_heat_map


@pytest.mark.parametrize("seed", range(8))
def test_trimming_removes_nested_borders_of_any_gray_level(tmp_path, seed):
    rng = np.random.RandomState(seed)
    image = Image.fromarray(rng.randint(0, 256, rng.randint(60, 200, 2), "uint8"))
    image.save(tmp_path / "original.png")
    for _ in range(rng.randint(1, 4)):
        image = ImageOps.expand(image, border=tuple(rng.randint(0, 90, 4)), fill=int(rng.randint(256)))
    image.save(tmp_path / "padded.png")

    original = preprocess_file(tmp_path / "original.png", 48)
    padded = preprocess_file(tmp_path / "padded.png", 48)
    np.testing.assert_array_equal(padded.pixels, original.pixels)
    assert padded.shorter_side == original.shorter_side
    np.testing.assert_array_equal(original.pixels, read_image(tmp_path / "original.png", 48))


@pytest.mark.parametrize("suffix", [".png", ".jpg"])
def test_color_detection_flags_overlays_but_not_tints_or_borders(tmp_path, demo, suffix):
    def has_color_patches(image):
        path = tmp_path / f"image{suffix}"
        image.save(path)
        return preprocess_file(path, 64).has_color_patches

    pixels = demo.pixels()[0]
    grayscale = Image.fromarray(pixels)
    heat_map = np.random.RandomState(0).normal(size=(7, 7))
    assert has_color_patches(Image.fromarray(overlay_heat_map(pixels, heat_map)))
    assert not has_color_patches(ImageOps.colorize(grayscale, "navy", "white"))
    assert not has_color_patches(ImageOps.expand(grayscale.convert("RGB"), 32, "red"))


@pytest.mark.parametrize(("image_count", "expected_shape"), [(0, (0, 0, 0)), (2, (2, 4, 4))])
def test_stacked_pixels_are_uint8_with_three_axes(image_count, expected_shape):
    pixels = stack_pixels([PreprocessedImage(np.zeros((4, 4), "uint8"), 4)] * image_count)
    assert pixels.shape == expected_shape
    assert pixels.dtype == "uint8"
