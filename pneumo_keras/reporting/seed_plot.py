"""The dot plot of each paper's seeds against its published value, as an SVG file.

Horizontal positions are percentages and there is no viewBox, so the plot fits any width without scaling its text.
"""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from pneumo_keras.reporting.templating import render_template

MARGIN = 5  # at each side, in percent of the width
DOT_SPACING = 7  # in pixels, between the stacked dots of nearly equal values
MAX_STACK_HEIGHT = 42


class SeedRow(NamedTuple):
    """One paper's published rate, and the same rate in each rerun."""

    label: str
    published: float
    published_text: str
    seed_values: list[float]


def render_seed_plot(rows: Sequence[SeedRow]) -> str:
    """Return an SVG document with one row of dots for each of `rows`, on a common axis."""
    percentages = [100 * value for row in rows for value in [row.published, *row.seed_values]]
    step = 10 if max(percentages) - min(percentages) > 20 else 5
    first_tick = step * (math.ceil(min(percentages) / step) - 1)
    last_tick = step * math.ceil(max(percentages) / step)

    def get_x(value: float) -> float:
        return round(MARGIN + (100 - 2 * MARGIN) * (100 * value - first_tick) / (last_tick - first_tick), 2)

    plotted_rows = [
        {"row": row, "published_x": get_x(row.published), "dots": _stack_dots(sorted(map(get_x, row.seed_values)))}
        for row in rows
    ]
    ticks = {tick: get_x(tick / 100) for tick in range(first_tick, last_tick + 1, step)}
    return render_template("seeds.svg.j2", rows=plotted_rows, ticks=ticks)


def _stack_dots(positions: list[float]) -> list[tuple[float, float]]:
    """Return each horizontal position with a vertical offset, which separates the dots that would coincide."""
    bins = [round(position) for position in positions]
    counts = Counter(bins)
    spacing = min(DOT_SPACING, MAX_STACK_HEIGHT / max(counts.values()))
    dots = []
    for index, (position, bin_index) in enumerate(zip(positions, bins, strict=True)):
        rank = index - bins.index(bin_index)
        dots.append((position, round(spacing * (rank - (counts[bin_index] - 1) / 2), 1)))
    return dots
