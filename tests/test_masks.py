"""Masks and blank images in a labelled dataset."""

import io

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFilter, ImageOps
from test_dicom import write_dicom

from pneumo_keras.data import load_dataset, masks
from pneumo_keras.data.images import open_image
from pneumo_keras.data.masks import is_mask_or_blank
from pneumo_keras.data.synthetic import generate_radiograph
from pneumo_keras.messages import InputError


def create_mask(size, colors=(255, 255), mode="L"):
    mask = Image.new(mode, (size, size))
    for left, color in zip((0.12, 0.54), colors, strict=True):
        ImageDraw.Draw(mask).ellipse([left * size, 0.15 * size, (left + 0.34) * size, 0.85 * size], color)
    return mask


def create_captioned_blank(size):
    image = Image.new("L", (size, size))
    ImageDraw.Draw(image).text((size / 4, size / 2), "Image not available", 255, font_size=size / 18)
    return image


def create_radiograph(size):
    return generate_radiograph("viral", np.random.RandomState(0)).resize((size, size))


def is_skipped(image, image_format="PNG", **options):
    file = io.BytesIO()
    image.save(file, image_format, **options)
    file.seek(0)
    return is_mask_or_blank(open_image(file), file.getvalue())


NON_RADIOGRAPHS = {
    "binary": create_mask,
    "class indices": lambda size: create_mask(size, (1, 2)),
    "colored": lambda size: create_mask(size, ("red", "green"), "RGB"),
    "inverted": lambda size: ImageOps.invert(create_mask(size)),
    "resized": lambda size: create_mask(256).resize((size, size), Image.Resampling.BILINEAR),
    "blurred": lambda size: create_mask(size).filter(ImageFilter.GaussianBlur(1)),
    "black": lambda size: Image.new("L", (size, size)),
    "white": lambda size: Image.new("RGB", (size, size), "white"),
    "captioned": create_captioned_blank,
}


@pytest.mark.parametrize("name", NON_RADIOGRAPHS)
@pytest.mark.parametrize("size", [224, 1001])
@pytest.mark.parametrize(
    ("image_format", "options"), [("PNG", {}), ("BMP", {}), ("TIFF", {}), ("JPEG", {}), ("JPEG", {"quality": 95})]
)
def test_masks_and_blank_images_are_detected(name, size, image_format, options):
    assert is_skipped(NON_RADIOGRAPHS[name](size), image_format, **options)


@pytest.mark.parametrize("values", [(0, 1), (0, 65535), (32768, 32768)])
def test_16_bit_masks_are_detected(values):
    pixels = np.where(np.asarray(create_mask(600)), values[1], values[0])
    assert is_skipped(Image.fromarray(pixels.astype("uint16")))


def test_blank_image_with_noise_is_detected():
    pixels = np.random.RandomState(0).normal(128, 2, (300, 300))
    assert is_skipped(Image.fromarray(pixels.astype("uint8")))


@pytest.mark.parametrize(
    "transform",
    [
        lambda image: ImageOps.expand(image, 250),
        lambda image: Image.composite(image, Image.new("L", image.size), create_mask(224)),
        lambda image: image.point(lambda level: 100 + level // 5),
        lambda image: image.resize((28, 28)),
    ],
    ids=["padded", "lungs only", "low contrast", "thumbnail"],
)
def test_unusual_radiographs_are_kept(transform):
    assert not is_skipped(transform(create_radiograph(224)))


def test_large_radiograph_is_not_decoded():
    file = io.BytesIO()
    create_radiograph(1000).save(file, "JPEG", quality=90)
    file.seek(0)
    assert not is_mask_or_blank(open_image(file)._replace(decode=pytest.fail), file.getvalue())


def test_small_radiograph_is_decoded_only_as_a_preview(monkeypatch):
    monkeypatch.setattr(masks, "open_image", pytest.fail)
    assert not is_skipped(create_radiograph(224), "JPEG")


@pytest.mark.parametrize("quality", [50, 75, 95, 100])
@pytest.mark.parametrize("size", [64, 224, 512])
def test_preview_changes_no_result_for_masks_with_many_edges(monkeypatch, size, quality):
    rng = np.random.RandomState(0)
    fields = [Image.fromarray(rng.randint(0, 256, (cell_count, cell_count), "uint8")) for cell_count in range(2, 30, 2)]
    images = [field.resize((size, size)).point(lambda level: 255 * (level > 128)) for field in fields]
    actual = [is_skipped(image, "JPEG", quality=quality) for image in images]
    monkeypatch.setattr(masks, "MAX_SHADED_PREVIEW_FRACTION", 1)
    assert actual == [is_skipped(image, "JPEG", quality=quality) for image in images]


def test_skipped_files_do_not_change_the_dataset(write_images, capsys):
    root_directory = write_images("NORMAL/a.png", "PNEUMONIA/b.png")
    expected = load_dataset(root_directory)
    (root_directory / "NORMAL/masks").mkdir()
    create_mask(64).save(root_directory / "NORMAL/masks/a.png")
    write_dicom(root_directory / "PNEUMONIA/unexposed.dcm", np.full((600, 600), 100, "uint16"))
    assert load_dataset(root_directory).manifest.equals(expected.manifest)
    warning = capsys.readouterr().err
    assert "2 masks or blank images" in warning
    assert "NORMAL/masks/a.png" in warning


def test_class_of_only_masks_is_rejected(write_images):
    root_directory = write_images("NORMAL/a.png", "PNEUMONIA/b.png")
    create_mask(64).save(root_directory / "PNEUMONIA/b.png")
    with pytest.raises(InputError, match=r"(?s)only masks or blank images.*PNEUMONIA/b\.png"):
        load_dataset(root_directory)
