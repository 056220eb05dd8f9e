"""Decode image files of any supported format to 8-bit grayscale."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from os import cpu_count
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from pneumo_keras.data.format_errors import SUPPORTED_FORMATS_TEXT as SUPPORTED_FORMATS_TEXT
from pneumo_keras.data.format_errors import build_format_error
from pneumo_keras.data.pixels import ImageFile, NoImageError, convert_to_8_bit
from pneumo_keras.data.resizing import resize_image, validate_resize_method
from pneumo_keras.messages import InputError, format_items
from pneumo_keras.progress import create_progress_bar

COMMON_SUFFIXES = {".jpg", ".jpeg", ".png", ".tif", ".tiff", ".bmp"}  # `is_image` opens files with any other suffix
KNOWN_SUFFIXES = {*COMMON_SUFFIXES, ".dcm", ".dicom", ".jfif", ".webp", ".gif", ".jp2", ".avif"}
PILLOW_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "GIF", "JPEG2000", "AVIF", "PPM")
MAX_PIXELS = 80_000_000  # a large X-ray detector has under 20 million
TOO_LARGE_MESSAGE = f"larger than the limit of {MAX_PIXELS // 10**6} million pixels"
OUT_OF_MEMORY_MESSAGE = "not enough memory to decode it. Free some memory, or use a smaller copy"
TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
DICOM_SIGNATURE = b"DICM"
DICOM_SIGNATURE_OFFSET = 128
PNG_BIT_DEPTH_OFFSET = 24
READ_CHUNK_SIZE = 256  # bounds the number of results in memory

# Pillow warns at a size above MAX_PIXELS, which `open_image` rejects anyway.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


def is_image(path: Path) -> bool:
    """Return whether to decode `path`. Corrupt and unreadable files count as images, so that an error names them."""
    if path.suffix.lower() in COMMON_SUFFIXES:
        return True
    if path.exists() and not (path.is_file() or path.is_dir()):  # opening a named pipe would block
        return False
    try:
        with path.open("rb") as file:
            open_image(file)
    except NoImageError:
        return False
    except UnidentifiedImageError:
        return path.suffix.lower() in KNOWN_SUFFIXES
    except Exception:
        return True
    return True


def open_image(file: BinaryIO) -> ImageFile:
    """Detect the format of `file` from its content and read its header. Keep `file` open until it is decoded."""
    prefix = file.read(DICOM_SIGNATURE_OFFSET + len(DICOM_SIGNATURE))
    file.seek(0)
    if prefix[DICOM_SIGNATURE_OFFSET:] == DICOM_SIGNATURE:
        from pneumo_keras.data.dicom import open_dicom  # slow to import

        image_file = open_dicom(file)
    elif prefix.startswith(TIFF_SIGNATURES):
        image_file = _open_tiff(file)
    else:
        image = _open_with_pillow(file, PILLOW_FORMATS)
        is_16_bit_png = image.format == "PNG" and prefix[PNG_BIT_DEPTH_OFFSET] == 16
        if is_16_bit_png and not image.mode.startswith("I"):
            image_file = ImageFile(image.size, image.mode, partial(_decode_16_bit_color_png, file))
        else:
            image_file = _wrap_pillow_image(image, file)
    width, height = image_file.size
    if width * height > MAX_PIXELS:
        raise ValueError(TOO_LARGE_MESSAGE)
    return image_file


def read_image(path: Path, size: int | None = None, resize: str = "fast") -> np.ndarray:
    """Decode an image file to 8-bit grayscale, with its EXIF orientation applied.

    Args:
        path: A JPEG, PNG, TIFF, BMP, WebP, GIF, AVIF, JPEG 2000, PNM or DICOM file, with any suffix.
        size: The width and height to resize to, ignoring the aspect ratio. Default: no resizing.
        resize: The resize method: "fast", "antialiased", "bilinear" or "nearest".

    Returns:
        A uint8 array of shape (size, size), or (height, width) if `size` is None.

    Raises:
        InputError: If `resize` is not a resize method.
        OSError: If the file is unreadable, truncated or in an unsupported format.
        ValueError: If the file is corrupt, is an unsupported variant of JPEG or DICOM, does not contain exactly one
            image, or has over 80 million pixels.
    """
    validate_resize_method(resize)
    # Pass a file object: given a path, Pillow memory-maps an uncompressed TIFF and corrupts it if it is rotated.
    with Path(path).open("rb") as file:
        image = open_image(file).decode(size if resize == "fast" else None)
        return resize_image(image, size, resize) if size else np.asarray(image)


def _open_with_pillow(file: BinaryIO, formats: tuple[str, ...]) -> Image.Image:
    try:
        return Image.open(file, formats=formats)
    except UnidentifiedImageError:
        raise build_format_error(file) from None


def _wrap_pillow_image(image: Image.Image, file: BinaryIO) -> ImageFile:
    is_high_bit_depth = image.mode.startswith(("I", "F"))

    def decode(size: int | None) -> Image.Image:
        if size:
            image.draft("L", (2 * size, 2 * size))  # JPEG can skip detail that resizing would discard
        ImageOps.exif_transpose(image, in_place=True)
        if is_high_bit_depth:  # Pillow's conversion would clip at 255
            return convert_to_8_bit(np.asarray(image))
        if image.has_transparency_data:
            background = Image.new("RGBA", image.size, "black")
            return Image.alpha_composite(background, image.convert("RGBA")).convert("L")
        return image if image.mode == "L" else image.convert("L")

    def decode_color() -> Image.Image:
        if image.format != "JPEG":
            return image
        color_image = Image.open(file, formats=["JPEG"])  # `decode` configured `image` to skip the color channels
        color_image.draft("RGB", (64, 64))
        return ImageOps.exif_transpose(color_image)

    is_grayscale = Image.getmodebase(image.mode) == "L"
    return ImageFile(
        image.size,
        image.mode,
        decode,
        is_decoder_independent=not is_high_bit_depth,
        decode_color=None if is_grayscale else decode_color,
    )


def _decode_16_bit_color_png(file: BinaryIO, _size: int | None) -> Image.Image:
    """Decode with imagecodecs. Pillow keeps only the high byte, which leaves 12-bit data almost black."""
    import imagecodecs

    file.seek(0)
    return convert_to_8_bit(imagecodecs.png_decode(file.read()))


def _open_tiff(file: BinaryIO) -> ImageFile:
    """Open the largest page of a TIFF file. Smaller pages are thumbnails."""
    import tifffile

    pages = []
    for top_level_page in tifffile.TiffFile(file).pages:
        pages.append(top_level_page.aspage())
        pages.extend(child.aspage() for child in top_level_page.aspage().pages or ())
    if not pages:
        raise ValueError("a TIFF file that is corrupt or contains no image")
    areas = [page.imagewidth * page.imagelength for page in pages]
    largest_page_count = areas.count(max(areas))
    if largest_page_count > 1:
        raise ValueError(f"a TIFF file of {largest_page_count} pages, not a single radiograph")
    page = pages[areas.index(max(areas))]
    if len(pages) == 1 and page.bitspersample <= 8 and page.sampleformat == tifffile.SAMPLEFORMAT.UINT:
        return _wrap_pillow_image(_open_with_pillow(file, ("TIFF",)), file)

    def decode(_size: int | None) -> Image.Image:
        values = page.asarray()
        if "S" in page.axes:  # the axis of the color samples
            values = np.moveaxis(values, page.axes.index("S"), -1)
        if page.photometric == tifffile.PHOTOMETRIC.PALETTE:
            values = np.asarray(page.colormap).T[values]
        image = convert_to_8_bit(values, invert=page.photometric == tifffile.PHOTOMETRIC.MINISWHITE)
        image.getexif()[ExifTags.Base.Orientation] = int(page.tags.valueof("Orientation", 1))
        return ImageOps.exif_transpose(image)

    mode = "RGB" if page.samplesperpixel > 2 else "I"
    return ImageFile((page.imagewidth, page.imagelength), mode, decode)


def repeat_channels(pixels: np.ndarray, channels: int) -> np.ndarray:
    """Convert grayscale `pixels` of shape (...) to float32 of shape (..., channels)."""
    return np.stack([pixels] * channels, axis=-1, dtype="float32")


def try_read_files[Result](read: Callable[[Path], Result], paths: Sequence[Path]) -> Iterator[Result | InputError]:
    """Yield `read(path)` for each path in order, using a thread pool. Yield an InputError for a file that fails."""

    def try_read(path: Path) -> Result | InputError:
        try:
            return read(path)
        except MemoryError:
            return InputError(OUT_OF_MEMORY_MESSAGE)
        except Image.DecompressionBombError:
            return InputError(TOO_LARGE_MESSAGE)
        except Exception as error:  # the decoders raise many exception types for a corrupt file
            return InputError(getattr(error, "strerror", None) or str(error))

    with ThreadPoolExecutor(cpu_count()) as pool:
        for start in range(0, len(paths), READ_CHUNK_SIZE):
            yield from pool.map(try_read, paths[start : start + READ_CHUNK_SIZE])


def read_files[Result](read: Callable[[Path], Result], paths: Sequence[Path]) -> Iterator[Result]:
    """Yield the successful results of `try_read_files`, then raise one InputError that lists all failures."""
    failures = []
    for path, result in zip(paths, try_read_files(read, paths), strict=True):
        if isinstance(result, InputError):
            failures.append(f"{path}: {result}")
        else:
            yield result
    if failures:
        raise InputError(f"Cannot read {len(failures)} of the images:{format_items(failures)}")


def read_files_with_progress[Result](
    read: Callable[[Path], Result], paths: Sequence[Path], description: str
) -> Iterator[Result]:
    """Yield the results of `read_files` while showing a progress bar."""
    with create_progress_bar(description, len(paths)) as progress_bar:
        for result in read_files(read, paths):
            progress_bar.update()
            yield result
