"""Find the content of a radiograph inside its borders and padding."""

import numpy as np

Box = tuple[int, int, int, int]  # left, top, right, bottom

BORDER_TOLERANCE = 6  # gray levels by which a uniform line may deviate from its median, to allow for compression

MIN_UNIFORM_FRACTION = 0.85  # of a line's pixels; the rest may be a marker or a caption

SAMPLES_PER_LINE = 128

MIN_CONTENT_SIZE = 8  # pixels


def find_content_box(pixels: np.ndarray) -> Box:
    """Return the box inside all uniform borders, nested ones included, or the full image if it is all border."""
    height, width = pixels.shape
    left, top, right, bottom = 0, 0, width, height
    while min(right - left, bottom - top) >= MIN_CONTENT_SIZE:
        rows = pixels[top:bottom, left:right]
        columns = rows.T
        border_widths = [_count_uniform_lines(lines) for lines in (columns, rows, columns[::-1], rows[::-1])]
        if not any(border_widths):
            return left, top, right, bottom
        left += border_widths[0]
        top += border_widths[1]
        right -= border_widths[2]
        bottom -= border_widths[3]
    return 0, 0, width, height


def _count_uniform_lines(lines: np.ndarray) -> int:
    """Count the leading uniform rows of `lines`."""
    stride = max(1, lines.shape[1] // SAMPLES_PER_LINE)
    samples = lines[:, ::stride]
    line_count = 0
    while line_count < len(samples):
        # Most radiographs have no border, so the block starts at one line and grows geometrically.
        block = samples[line_count : 4 * line_count + 1].astype(np.int16)
        medians = np.sort(block, axis=1)[:, block.shape[1] // 2, None]
        is_uniform = (np.abs(block - medians) <= BORDER_TOLERANCE).mean(axis=1) >= MIN_UNIFORM_FRACTION
        if not is_uniform.all():
            return line_count + int(is_uniform.argmin())
        line_count += len(block)
    return line_count
