"""Image decoding for every format except DICOM, and the pixel cache."""

from functools import partial

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import ExifTags, Image
from tqdm import tqdm

from pneumo_keras.data import images, load_dataset, read_image
from pneumo_keras.data.texture import extract_texture_features
from pneumo_keras.messages import InputError

GRADIENT = np.add.outer(np.arange(96), np.arange(161)).astype(np.uint8)  # from 0 to 255, and not square
ROTATE_CLOCKWISE = 6  # an EXIF orientation


def create_gradient(bit_depth, dtype="uint16"):
    return (GRADIENT / 255 * (2**bit_depth - 1)).round().astype(dtype)


GRADIENT_12_BIT = create_gradient(12)
GRADIENT_16_BIT = create_gradient(16)


def create_shuffled_palette_image():
    levels = np.random.RandomState(0).permutation(256).astype(np.uint8)
    image = Image.fromarray(np.argsort(levels).astype(np.uint8)[GRADIENT])
    image.putpalette(np.repeat(levels, 3).tobytes())
    return image


IMAGE_BY_FILE_NAME = {
    "gray.bmp": Image.fromarray(GRADIENT),
    "rgb.png": Image.fromarray(GRADIENT).convert("RGB"),
    "alpha.png": Image.fromarray(GRADIENT).convert("RGBA"),
    "gray-alpha.png": Image.fromarray(GRADIENT).convert("LA"),
    "cmyk.tif": Image.fromarray(GRADIENT).convert("CMYK"),
    "palette.png": create_shuffled_palette_image(),
    "8-in-16.png": Image.fromarray(create_gradient(8)),
    "12.png": Image.fromarray(GRADIENT_12_BIT),
    "16.png": Image.fromarray(GRADIENT_16_BIT),
    "16.tif": Image.fromarray(GRADIENT_16_BIT),
    "16-big-endian.tif": Image.fromarray(create_gradient(16, ">u2")),
    "float.tif": Image.fromarray(GRADIENT.astype(np.float32) / 255),
}


@pytest.mark.parametrize("file_name", IMAGE_BY_FILE_NAME)
def test_pillow_modes_decode_to_the_same_pixels(tmp_path, file_name):
    IMAGE_BY_FILE_NAME[file_name].save(tmp_path / file_name)
    np.testing.assert_array_equal(read_image(tmp_path / file_name), GRADIENT)


def write_tiff_with_thumbnail(path, data, **thumbnail_options):
    with tifffile.TiffWriter(path) as writer:
        writer.write(data[::8, ::8], subfiletype=1, **thumbnail_options)
        writer.write(data)


def create_tiff_writer(data, **options):
    return partial(tifffile.imwrite, data=data, **options)


WRITER_BY_ENCODING = {
    "min-is-white, 16-bit": create_tiff_writer(65535 - GRADIENT_16_BIT, photometric="miniswhite"),
    "min-is-white, 12-bit": create_tiff_writer(4095 - GRADIENT_12_BIT, photometric="miniswhite"),
    "min-is-white, 12 of 16 bits": create_tiff_writer(65535 - GRADIENT_12_BIT, photometric="miniswhite"),
    "min-is-white, 8-bit": create_tiff_writer(255 - GRADIENT, photometric="miniswhite"),
    "signed, 16-bit": create_tiff_writer((GRADIENT_16_BIT.astype(int) - 32768).astype("int16")),
    "signed, 12-bit": create_tiff_writer(GRADIENT_12_BIT.astype("int16") - 2048, byteorder=">"),
    "signed, non-negative": create_tiff_writer(GRADIENT_12_BIT.astype("int16"), compression="lzw"),
    "after a thumbnail": partial(write_tiff_with_thumbnail, data=GRADIENT),
    "in the SubIFD of a thumbnail": partial(write_tiff_with_thumbnail, data=GRADIENT_12_BIT, subifds=1),
    "12-bit RGB TIFF": create_tiff_writer(np.dstack([GRADIENT_12_BIT] * 3)),
    "12-bit planar RGB TIFF": create_tiff_writer(
        np.stack([GRADIENT_12_BIT] * 3), photometric="rgb", planarconfig="separate"
    ),
    "12-bit rotated TIFF": create_tiff_writer(
        np.rot90(GRADIENT_12_BIT), extratags=[(ExifTags.Base.Orientation, "H", 1, ROTATE_CLOCKWISE)]
    ),
    "12-bit RGB PNG": lambda path: path.write_bytes(imagecodecs.png_encode(np.dstack([GRADIENT_12_BIT] * 3))),
    "WebP": lambda path: Image.fromarray(GRADIENT).save(path, "WEBP", lossless=True),
    "JPEG 2000": lambda path: Image.fromarray(GRADIENT_16_BIT).save(path, "JPEG2000"),
}


@pytest.mark.parametrize("encoding", WRITER_BY_ENCODING)
def test_scanner_encodings_decode_to_the_same_pixels(tmp_path, encoding):
    WRITER_BY_ENCODING[encoding](tmp_path / "image")
    np.testing.assert_array_equal(read_image(tmp_path / "image"), GRADIENT)


@pytest.mark.parametrize("seed", range(8))
def test_hot_pixels_and_markers_do_not_affect_scaling(tmp_path, seed):
    random_state = np.random.RandomState(seed)
    bit_depth = random_state.choice([10, 12, 14])
    values = create_gradient(bit_depth)
    values[0, : random_state.randint(1, 3)] = random_state.randint(2**bit_depth, 65536)  # hot pixels
    values[1, : random_state.randint(100)] = 65535  # a burned-in marker
    Image.fromarray(values).save(tmp_path / "outliers.png")
    np.testing.assert_array_equal(read_image(tmp_path / "outliers.png")[2:], GRADIENT[2:])


@pytest.mark.parametrize(
    ("dtype", "low", "high"),
    [
        ("float32", -1, 1),
        ("float32", -2.1, 2.6),
        ("float32", 0, 0.004),
        ("float32", 0, 100),
        ("float64", 1e9, 1e9 + 1),
        ("float16", 0, 1),
        ("uint16", 32768, 36863),
        ("uint16", 1000, 5095),
        ("uint16", 60000, 60255),
        ("int16", -1024, 3071),
        ("int16", -30000, -25905),
        ("uint32", 2**31, 2**31 + 4095),
    ],
)
@pytest.mark.parametrize("photometric", ["minisblack", "miniswhite"])
def test_any_value_range_keeps_its_contrast(tmp_path, dtype, low, high, photometric):
    levels = np.linspace(low, high, 256).astype(dtype)
    tifffile.imwrite(tmp_path / "image.tif", levels[GRADIENT], photometric=photometric)
    expected = GRADIENT if photometric == "minisblack" else 255 - GRADIENT
    np.testing.assert_allclose(read_image(tmp_path / "image.tif"), expected.astype(int), atol=1)


@pytest.mark.parametrize(
    ("dtype", "padding_value", "expected_level"),
    [("uint16", 0, 0), ("uint16", 65535, 255), ("float32", np.nan, 0), ("float32", np.inf, 0)],
)
def test_padding_does_not_affect_scaling(tmp_path, dtype, padding_value, expected_level):
    values = (GRADIENT_12_BIT + 32768).astype(dtype)
    tifffile.imwrite(tmp_path / "image.tif", np.pad(values, 30, constant_values=padding_value))
    expected = np.pad(GRADIENT, 30, constant_values=expected_level)
    np.testing.assert_array_equal(read_image(tmp_path / "image.tif"), expected)


@pytest.mark.parametrize(("factor", "low", "high"), [(1, 90, 140), (257, 10, 245)])
def test_8_bit_data_and_nearly_filled_bit_depths_are_not_stretched(tmp_path, factor, low, high):
    expected = GRADIENT.clip(low, high)
    Image.fromarray(expected.astype("uint16") * factor).save(tmp_path / "image.png")
    np.testing.assert_array_equal(read_image(tmp_path / "image.png"), expected)


def test_sparse_highlights_near_the_anatomy_are_not_clipped(tmp_path):
    expected = GRADIENT.clip(0, 195)
    expected[0, 1:11] = range(228, 256, 3)
    tifffile.imwrite(tmp_path / "image.tif", (expected / 127.5 - 1).astype("float32"))
    np.testing.assert_array_equal(read_image(tmp_path / "image.tif"), expected)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("value", [0, -3.5, 1e30, np.nan])
def test_constant_float_image_is_black(tmp_path, value):
    tifffile.imwrite(tmp_path / "image.tif", np.full((9, 9), value, "float32"))
    assert not read_image(tmp_path / "image.tif").any()


CONTENT_BY_CAUSE = {
    "12-bit JPEG": imagecodecs.jpeg8_encode(GRADIENT_12_BIT, bitspersample=12),
    "16-bit JPEG": imagecodecs.jpeg8_encode(GRADIENT_16_BIT, lossless=True, bitspersample=16),
    "JPEG-LS": imagecodecs.jpegls_encode(GRADIENT_12_BIT),
    "JPEG XL": imagecodecs.jpegxl_encode(GRADIENT),
    "JPEG file whose header is truncated": imagecodecs.jpeg8_encode(GRADIENT)[:20],
    "PNG file whose header is truncated": imagecodecs.png_encode(GRADIENT)[:10],
    "HEIC": b"\0\0\0\x18ftypheic\0\0\0\0",
    "Git LFS": b"version https://git-lfs.github.com/spec/v1",
    "empty": b"",
    "not a JPEG": b"notes",
}


@pytest.mark.parametrize("cause", CONTENT_BY_CAUSE)
def test_error_names_the_cause(tmp_path, cause):
    (tmp_path / "image.jpg").write_bytes(CONTENT_BY_CAUSE[cause])
    [error] = images.try_read_files(read_image, [tmp_path / "image.jpg"])
    assert cause in str(error)


def test_multi_page_tiff_is_rejected(tmp_path):
    tifffile.imwrite(tmp_path / "stack.tif", np.stack([GRADIENT] * 5))
    with pytest.raises(ValueError, match="5 pages"):
        read_image(tmp_path / "stack.tif")


@pytest.mark.parametrize(
    ("file_name", "options"), [("rotated.jpg", {"quality": 98}), ("rotated.png", {}), ("rotated.tif", {})]
)
def test_exif_orientation_is_applied(tmp_path, file_name, options):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = ROTATE_CLOCKWISE
    Image.fromarray(np.rot90(GRADIENT)).save(tmp_path / file_name, exif=exif, **options)
    np.testing.assert_allclose(read_image(tmp_path / file_name), GRADIENT.astype(int), atol=2)


def test_reduced_scale_jpeg_decoding_matches_png(tmp_path):
    large_image = Image.fromarray(GRADIENT).resize((1500, 1100))
    large_image.save(tmp_path / "a.jpg", quality=98)
    large_image.save(tmp_path / "a.png")
    expected = read_image(tmp_path / "a.png", 224).astype(int)
    np.testing.assert_allclose(read_image(tmp_path / "a.jpg", 224), expected, atol=2)


def test_pixel_keys_include_the_decoder_version_only_for_high_bit_depth(write_images):
    root_directory = write_images("NORMAL/a.jpg", "NORMAL/b.png", "PNEUMONIA/c.tif")
    Image.fromarray(GRADIENT_12_BIT).save(root_directory / "PNEUMONIA/d.png")
    dataset = load_dataset(root_directory)
    assert (dataset.manifest.sha256 == dataset.pixel_keys).tolist() == [True, True, True, False]


def test_pixel_cache_is_memory_mapped_and_rebuilt_when_truncated(cold_cache, write_images):
    dataset = load_dataset(write_images("NORMAL/a.png", "PNEUMONIA/b.png"))
    expected = [read_image(path, 32) for path in dataset.paths]
    assert isinstance(dataset.pixels(32), np.memmap)
    [cache_path] = cold_cache.glob("images/*.npy")
    for byte_count in (500, 20, 0):
        cache_path.write_bytes(cache_path.read_bytes()[:byte_count])
        np.testing.assert_array_equal(dataset.pixels(32), expected)


def test_modified_file_is_decoded_again(write_images):
    original_pixels = load_dataset(write_images("NORMAL/a.png", "PNEUMONIA/b.png")).pixels(32)
    modified_pixels = load_dataset(write_images("PNEUMONIA/b.png")).pixels(32)
    assert (original_pixels == modified_pixels).all(axis=(1, 2)).tolist() == [True, False]


def test_one_error_lists_every_unreadable_file(write_images):
    root_directory = write_images("NORMAL/a.png", "NORMAL/empty.png", "PNEUMONIA/b.png", "PNEUMONIA/text.jpg")
    (root_directory / "NORMAL/empty.png").write_bytes(b"")
    (root_directory / "PNEUMONIA/text.jpg").write_text("hello")
    with pytest.raises(InputError, match=r"(?s)2 of the images.*empty\.png.*text\.jpg"):
        load_dataset(root_directory)


def test_progress_bars_count_every_file_and_are_omitted_for_cached_results(cold_cache, write_images, monkeypatch):
    progress_bars = []

    def create_recorded_bar(description, total):
        progress_bars.append(tqdm(desc=description, total=total))
        return progress_bars[-1]

    monkeypatch.setattr(images, "create_progress_bar", create_recorded_bar)
    dataset = load_dataset(write_images("NORMAL/a.png", "NORMAL/b.png", "PNEUMONIA/c.png"))
    for _ in range(2):
        dataset.pixels(32)
        extract_texture_features(dataset)
    assert [(bar.desc, bar.n, bar.total) for bar in progress_bars] == [
        ("hashing images", 3, 3),
        ("decoding at 32 px", 3, 3),
        ("extracting texture features", 3, 3),
    ]
