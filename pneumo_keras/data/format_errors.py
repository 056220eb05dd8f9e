"""Explain why no decoder opens a file, from the signature in its first bytes."""

import re
import struct
from typing import BinaryIO

from PIL import UnidentifiedImageError

SUPPORTED_FORMATS_TEXT = "JPEG, PNG, TIFF, DICOM or other supported"
SIGNATURE_SIZE = 32
JPEG_SIGNATURE = b"\xff\xd8\xff"
JPEG_FRAME_MARKERS = set(range(0xFFC0, 0xFFD0)) - {0xFFC4, 0xFFC8, 0xFFCC}
JPEG_LS_FRAME_MARKER = 0xFFF7
# A first element of group 2 or 8, with an explicit value representation or a short length.
BARE_DICOM_SIGNATURE = rb"DICM|[\x02\x08]\0.\0([A-Z]{2}|.\0\0\0)|\0\x08\0.[A-Z]{2}"
CONVERSION_ADVICE = "which is not supported. Convert it to PNG"
DESCRIPTION_BY_SIGNATURE = {
    rb"\Z": f"an empty file, not a {SUPPORTED_FORMATS_TEXT} image",
    JPEG_SIGNATURE: "a JPEG file whose header is truncated or corrupt",
    rb"\x89PNG": "a PNG file whose header is truncated or corrupt",
    rb"II[*+]\0|MM\0[*+]": "a TIFF file that is corrupt or has an unsupported compression or sample format",
    rb"GIF8": "a GIF file whose header is truncated or corrupt",
    rb"RIFF....WEBP": "a WebP file whose header is truncated or corrupt",
    rb"\0\0\0\x0cjP  |\xff\x4f\xff\x51": "a JPEG 2000 file whose header is truncated or corrupt",
    rb"....ftypavi[fs]": "an AVIF file whose header is truncated or corrupt",
    rb"....ftyp(hei|hev|mif1)": f"a HEIF (HEIC) image, {CONVERSION_ADVICE}",
    rb"\xff\x0a|\0\0\0\x0cJXL ": f"a JPEG XL image, {CONVERSION_ADVICE}",
    rb"%PDF": f"a PDF document, {CONVERSION_ADVICE}",
    rb"version https://git-lfs": "a Git LFS pointer, not the image. Run `git lfs pull`",
}


def build_format_error(file: BinaryIO) -> Exception:
    """Return the exception for a `file` that no decoder opens.

    Returns:
        A ValueError for a JPEG or DICOM variant that is certainly an image, so that a dataset never skips it whatever
        its suffix, and otherwise an UnidentifiedImageError.
    """
    file.seek(0)
    prefix = file.read(SIGNATURE_SIZE)
    if re.match(BARE_DICOM_SIGNATURE, prefix, re.DOTALL):
        return ValueError("a DICOM file without the 128-byte preamble. Export it again as a DICOM Part 10 file")
    if prefix.startswith(JPEG_SIGNATURE):
        variant = _find_unsupported_jpeg_variant(file)
        if variant:
            return ValueError(f"a {variant} image, {CONVERSION_ADVICE}")
    for signature, description in DESCRIPTION_BY_SIGNATURE.items():
        if re.match(signature, prefix, re.DOTALL):
            return UnidentifiedImageError(description)
    return UnidentifiedImageError(f"not a {SUPPORTED_FORMATS_TEXT} image")


def _find_unsupported_jpeg_variant(file: BinaryIO) -> str:
    """Return a name such as "12-bit JPEG" from the frame header, or "" if it is missing or has 8-bit samples."""
    segment_header = struct.Struct(">HHB")  # the marker, the length and, in a frame header, the bit depth
    file.seek(2)
    while len(header_bytes := file.read(segment_header.size)) == segment_header.size:
        marker, length, bit_depth = segment_header.unpack(header_bytes)
        if marker == JPEG_LS_FRAME_MARKER:
            return "JPEG-LS"
        if marker in JPEG_FRAME_MARKERS:
            return "" if bit_depth == 8 else f"{bit_depth}-bit JPEG"
        if marker < 0xFF00:
            break
        file.seek(file.tell() + length - 3)
    return ""
