"""Draw and write the Grad-CAM overlays of `pneumo predict`."""

import hashlib
import io
import textwrap
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from PIL.PngImagePlugin import PngInfo

from pneumo_keras.evaluation.plots import overlay_heat_map
from pneumo_keras.messages import DISCLAIMER
from pneumo_keras.storage.backups import write_with_backup

CHECKSUM_FIELD = "pneumo_keras"  # the PNG text field that holds the checksum of an overlay's pixels
DESCRIPTION_FIELD = "Description"  # the standard PNG text field that repeats the caption and the rejection
OVERLAY_SIZE = 448  # the width and height of the radiograph, in pixels
MARGIN = 8
LINE_HEIGHT = 16
LINE_LENGTH = 72  # characters
FONT = ImageFont.load_default(12)
REJECTION_COLOR = "yellow"


def draw_overlay(pixels: np.ndarray, heat_map: np.ndarray, caption: str, rejection: str) -> Image.Image:
    """Return `pixels` tinted by `heat_map`, above a color bar, `caption` and `rejection`, which may be empty."""
    lines = [(line, "white") for line in textwrap.wrap(caption, LINE_LENGTH)]
    lines += [(line, REJECTION_COLOR) for line in textwrap.wrap(rejection, LINE_LENGTH)]
    lines.append((DISCLAIMER, "silver"))
    tinted = Image.fromarray(overlay_heat_map(pixels, heat_map))
    color_bar = _draw_color_bar(float(np.abs(heat_map).max()))
    text_top = OVERLAY_SIZE + MARGIN + color_bar.height

    overlay = Image.new("RGB", (OVERLAY_SIZE, text_top + len(lines) * LINE_HEIGHT + MARGIN))
    overlay.paste(tinted.resize((OVERLAY_SIZE, OVERLAY_SIZE), Image.Resampling.BICUBIC))
    overlay.paste(color_bar, (MARGIN, OVERLAY_SIZE + MARGIN))
    canvas = ImageDraw.Draw(overlay)
    for index, (line, color) in enumerate(lines):
        canvas.text((MARGIN, text_top + index * LINE_HEIGHT), line, color, FONT)
    overlay.info[DESCRIPTION_FIELD] = f"{caption} {rejection}".strip()
    return overlay


def _draw_color_bar(limit: float) -> Image.Image:
    """Return the tints of mid-gray for values from `-limit` to `limit`, with their labels."""
    width = OVERLAY_SIZE - 2 * MARGIN
    gradient = overlay_heat_map(np.full((LINE_HEIGHT, width), 128), np.linspace(-1, 1, width)[None])
    color_bar = Image.new("RGB", (width, 2 * LINE_HEIGHT + MARGIN))
    color_bar.paste(Image.fromarray(gradient))
    canvas = ImageDraw.Draw(color_bar)
    canvas.text((0, LINE_HEIGHT), f"{-limit:+.3g}", "white", FONT, anchor="la")
    canvas.text((width / 2, LINE_HEIGHT), "Evidence for pneumonia (logits)", "white", FONT, anchor="ma")
    canvas.text((width, LINE_HEIGHT), f"{limit:+.3g}", "white", FONT, anchor="ra")
    return color_bar


def assign_overlay_paths(image_names: Sequence[str], output_directory: Path) -> list[Path]:
    """Return `output_directory/NAME.heatmap.png` for each name. One that is in use gets the suffix -2, -3 and so on."""
    overlay_paths = []
    name_counts: Counter[str] = Counter()
    for name in image_names:
        key = name.casefold()  # the file system may be case-insensitive
        while True:
            name_counts[key] += 1
            suffix = "" if name_counts[key] == 1 else f"-{name_counts[key]}"
            candidate = output_directory / f"{name}.heatmap{suffix}.png"
            if not candidate.exists() or _is_unmodified_overlay(candidate):
                overlay_paths.append(candidate)
                break
    return overlay_paths


def write_overlay(overlay: Image.Image, path: Path) -> Path | None:
    """Write a result of `draw_overlay`. Return the backup's path if `path` held a different overlay."""
    png_info = PngInfo()
    png_info.add_text(CHECKSUM_FIELD, _compute_checksum(overlay))
    png_info.add_text(DESCRIPTION_FIELD, overlay.info[DESCRIPTION_FIELD])
    buffer = io.BytesIO()
    overlay.save(buffer, "PNG", compress_level=1, pnginfo=png_info)
    path.parent.mkdir(parents=True, exist_ok=True)
    return write_with_backup(path, buffer.getvalue())


def _compute_checksum(image: Image.Image) -> str:
    return hashlib.sha256(image.tobytes()).hexdigest()


def _is_unmodified_overlay(path: Path) -> bool:
    try:
        with Image.open(path) as image:
            return image.info.get(CHECKSUM_FIELD) == _compute_checksum(image)
    except (OSError, ValueError):
        return False
