"""Decode DICOM files with the display pipeline of PS3.3 C.11.

Header values may identify a patient, so no warning or error message includes one.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import BinaryIO

import numpy as np
import pydicom
from PIL import Image, ImageOps
from pydicom import pixels
from pydicom.uid import UID, JPEGBaseline8Bit, JPEGExtended12Bit

from pneumo_keras.data.pixels import ImageFile, NoImageError, convert_to_8_bit

# pydicom's warnings quote invalid header values.
warnings.filterwarnings("ignore", module="pydicom")

# GDCM is used only if none of these applies, because it can abort the process on corrupt data.
PREFERRED_PLUGINS = ("pydicom", "pillow", "pylibjpeg")
LOSSY_JPEG_SYNTAXES = (JPEGBaseline8Bit, JPEGExtended12Bit)
UNSUPPORTED_COMPRESSION_MESSAGE = "a DICOM file encoded as {}, which is not supported. Export it uncompressed"
# Pairs of PhotometricInterpretation and PresentationLUTShape.
CONTRADICTORY_POLARITIES = (("MONOCHROME1", "IDENTITY"), ("MONOCHROME2", "INVERSE"))


@contextmanager
def _redact_errors(cause: str) -> Iterator[None]:
    """Replace an exception with a ValueError that states `cause`, because pydicom's messages quote the header."""
    try:
        yield
    except MemoryError:
        raise
    except Exception:
        raise ValueError(f"a DICOM file that is corrupt: {cause}") from None


def open_dicom(file: BinaryIO) -> ImageFile:
    """Read and validate the header of a single-frame DICOM image."""
    with _redact_errors("its header is truncated or invalid"):
        header = pydicom.dcmread(file, defer_size="1 MB")
        is_image = "Rows" in header or "Image" in header.file_meta.MediaStorageSOPClassUID.name
    if not is_image:
        raise NoImageError("a DICOM report, index or presentation state, which contains no image")
    with _redact_errors("an attribute that describes the image is missing or invalid"):
        size = (int(header.Columns), int(header.Rows))
        frame_count = int(header.get("NumberOfFrames") or 1)
        mode = "I" if header.PhotometricInterpretation.startswith("MONOCHROME") else "RGB"
        patient = (str(header.get("PatientID") or ""), str(header.get("PatientName") or ""))
        polarity = (header.PhotometricInterpretation, str(header.get("PresentationLUTShape")).strip().upper())
        transfer_syntax = UID(header.file_meta.TransferSyntaxUID)
        bit_depth = int(header.get("BitsStored") or 0)
    if frame_count > 1:
        raise ValueError(f"a DICOM file of {frame_count} frames, not a single radiograph")
    if polarity in CONTRADICTORY_POLARITIES:
        raise ValueError(
            "its PresentationLUTShape contradicts its PhotometricInterpretation, so it may be inverted. "
            "Export it again, or correct one of the two attributes"
        )
    plugin = _select_plugin(transfer_syntax, bit_depth)
    return ImageFile(size, mode, partial(_decode_pixels, header, plugin), patient=patient)


def _select_plugin(transfer_syntax: UID, bit_depth: int) -> str:
    """Return the name of pydicom's decoding plugin, or "" for its default. Raise ValueError if it has none."""
    if transfer_syntax in LOSSY_JPEG_SYNTAXES and bit_depth > 8:
        raise ValueError(UNSUPPORTED_COMPRESSION_MESSAGE.format("12-bit JPEG"))
    try:
        available_plugins = pixels.get_decoder(transfer_syntax).available_plugins
    except NotImplementedError:
        # The name of a private syntax is its UID, which is a header value.
        name = transfer_syntax.name if transfer_syntax.keyword else "a private transfer syntax"
        raise ValueError(UNSUPPORTED_COMPRESSION_MESSAGE.format(name)) from None
    return next((name for name in PREFERRED_PLUGINS if name in available_plugins), "")


def _decode_pixels(header: pydicom.Dataset, plugin: str, _size: int | None) -> Image.Image:
    # Raises MemoryError if the display pipeline's array does not fit. A plugin reports lack of memory as corrupt data.
    np.empty((header.Rows, header.Columns), "float64")
    with _redact_errors("its pixel data is missing, truncated or inconsistent with its header"):
        stored_values = pixels.pixel_array(header, decoding_plugin=plugin)
    with _redact_errors("its rescale, window, lookup table or padding value is invalid"):
        return _render_image(header, stored_values)


def _render_image(header: pydicom.Dataset, stored_values: np.ndarray) -> Image.Image:
    if header.PhotometricInterpretation == "PALETTE COLOR":
        stored_values = pixels.apply_color_lut(stored_values, header)
    if stored_values.ndim == 3:
        return convert_to_8_bit(stored_values)

    is_padding = _compute_padding_mask(header, stored_values)
    if is_padding.any() and not is_padding.all():
        # Crop the padding at the borders, and keep the remaining padding from affecting the intensity scaling.
        left, top, right, bottom = Image.fromarray(~is_padding).getbbox() or (0, 0, 0, 0)
        stored_values = stored_values[top:bottom, left:right]
        is_padding = is_padding[top:bottom, left:right]
        stored_values = np.where(is_padding, stored_values[~is_padding].min(), stored_values)
    image = _apply_display_pipeline(header, stored_values)
    return Image.fromarray(np.where(is_padding, 0, np.asarray(image)))


def _apply_display_pipeline(header: pydicom.Dataset, stored_values: np.ndarray) -> Image.Image:
    """Apply the modality transform, then the first VOI lookup table (LUT) or window, then the polarity."""
    invert = header.PhotometricInterpretation == "MONOCHROME1"
    slope = float(header.get("RescaleSlope") or 1)
    intercept = float(header.get("RescaleIntercept") or 0)
    modality_lut = _get_lut(header, "ModalityLUTSequence")
    voi_lut = _get_lut(header, "VOILUTSequence")

    values = _apply_lut(stored_values, modality_lut) if modality_lut else stored_values * slope + intercept
    if voi_lut:
        bit_depth = max(8, int(_read_lut_entries(voi_lut).max()).bit_length())  # the declared depth is often wrong
        display_values = _apply_lut(values, voi_lut) * (255 / (2**bit_depth - 1))
    elif header.get("WindowWidth") and header.get("WindowCenter") is not None:
        display_values = pixels.apply_windowing(values, _build_8_bit_window(header))
    elif modality_lut:
        return convert_to_8_bit(values, invert)
    else:  # the full range is displayed, so only the sign of the slope matters
        return convert_to_8_bit(stored_values, invert != (slope < 0))
    image = Image.fromarray(display_values.clip(0, 255).round().astype("uint8"))
    return ImageOps.invert(image) if invert else image


def _build_8_bit_window(header: pydicom.Dataset) -> pydicom.Dataset:
    """Copy the window of `header` to a new header for which `apply_windowing` returns values from 0 to 255."""
    window = pydicom.Dataset()
    window.PhotometricInterpretation = "MONOCHROME2"
    window.BitsStored = 8
    window.PixelRepresentation = 0
    window.WindowCenter = header.WindowCenter
    window.WindowWidth = header.WindowWidth
    window.VOILUTFunction = header.get("VOILUTFunction") or "LINEAR"
    return window


def _get_lut(header: pydicom.Dataset, keyword: str) -> pydicom.Dataset | None:
    """Return the first lookup table of the sequence `keyword`, or None if it is absent or empty."""
    sequence = header.get(keyword)
    if sequence and sequence[0].get("LUTDescriptor") and sequence[0].get("LUTData"):
        return sequence[0]
    return None


def _read_lut_entries(lut: pydicom.Dataset) -> np.ndarray:
    """Return the output values of `lut`. pydicom cannot read packed 8-bit entries, and overflows on unpacked ones."""
    entry_count = lut.LUTDescriptor[0] % 2**16 or 2**16
    if isinstance(lut.LUTData, bytes):
        is_big_endian = lut.original_encoding[1] is False
        words = np.frombuffer(lut.LUTData, ">u2" if is_big_endian else "<u2")
    else:
        words = np.array(lut.LUTData)
    if len(words) < entry_count:  # two 8-bit entries per word
        return words.astype("<u2").view("u1")[:entry_count]
    return words[:entry_count]


def _apply_lut(values: np.ndarray, lut: pydicom.Dataset) -> np.ndarray:
    entries = _read_lut_entries(lut)
    first_input_value = lut.LUTDescriptor[1]
    if first_input_value >= 2**15 and values.min() < 0:  # a negative number that was stored as unsigned
        first_input_value -= 2**16
    indices = values.round().astype("int64") - first_input_value
    return entries[indices.clip(0, len(entries) - 1)]


def _compute_padding_mask(header: pydicom.Dataset, stored_values: np.ndarray) -> np.ndarray:
    """Return a boolean mask of the pixels that `header` declares to be outside the exposed field."""
    padding_value = header.get("PixelPaddingValue")
    if padding_value is None:
        return np.zeros(stored_values.shape, bool)
    range_limit = header.get("PixelPaddingRangeLimit")
    if range_limit is None:
        range_limit = padding_value
    limits = np.array([padding_value, range_limit]).astype(stored_values.dtype)
    return (stored_values >= limits.min()) & (stored_values <= limits.max())
