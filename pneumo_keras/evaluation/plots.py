"""Figures for notebooks and reports. As in seaborn, each function is named after the plot that it returns."""

import io
import math
import textwrap
from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LinearSegmentedColormap, Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter, PercentFormatter
from numpy.typing import ArrayLike
from PIL import Image
from sklearn import metrics
from sklearn.calibration import calibration_curve

from pneumo_keras.data import CLASSES
from pneumo_keras.evaluation.captions import display_figure
from pneumo_keras.evaluation.intervals import MIN_SEEDS
from pneumo_keras.evaluation.metrics import CALIBRATION_BINS

COLORS = sns.color_palette("colorblind")
MEASURED_COLOR = COLORS[0]
PUBLISHED_COLOR = COLORS[3]
POSITIVE_RGB = [230, 30, 20]
NEGATIVE_RGB = [20, 90, 255]
MAX_OVERLAY_OPACITY = 0.6
MAX_LEGEND_RUNS = 6
MAX_LEGEND_LINE_LENGTH = 28
MAX_FIGURE_WIDTH = 5.4  # in inches. The text of a wider figure is illegible on a phone
RESOLUTION = 220  # in dots per inch. A page shows two dots in each CSS pixel
REFERENCE_LINE_STYLE: dict[str, Any] = {"color": "0.55", "linestyle": "--", "linewidth": 1}


class Plot(Figure):
    """A Matplotlib figure that Jupyter displays without pyplot, above a numbered caption."""

    title = ""
    caption = ""

    def titled(self, name: str, title: str, caption: str = "") -> Self:
        """Set the text that notebooks and reports show below the figure, and return the figure.

        Args:
            name: The name of the figure's file in a report.
            title: What the figure shows, as plain text.
            caption: How to read the figure, as Markdown.
        """
        self.set_label(name)
        self.title = title
        self.caption = caption
        return self

    def to_png(self) -> bytes:
        """Return the figure as a PNG file with 256 colors, which is much smaller than one in full color."""
        canvas = FigureCanvasAgg(self)
        self.set_dpi(RESOLUTION)
        canvas.draw()
        image = (
            Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB").quantize(method=Image.Quantize.MAXCOVERAGE)
        )
        buffer = io.BytesIO()
        image.save(buffer, format="png", dpi=(RESOLUTION, RESOLUTION))
        return buffer.getvalue()

    def _ipython_display_(self) -> None:
        width = round(self.get_figwidth() * RESOLUTION / 2)
        display_figure(self.to_png(), width, str(self.get_label()), self.title, self.caption)


def create_axes(count: int = 1, width: float = 2.7, height: float = 2.4) -> tuple[Plot, list[Axes]]:
    """Return a figure with `count` axes of `width` by `height` inches, in as many rows as `MAX_FIGURE_WIDTH` needs."""
    column_count = min(count, max(1, int(round(MAX_FIGURE_WIDTH / width, 3))))
    row_count = math.ceil(count / column_count)
    with sns.axes_style("ticks", {"axes.spines.top": False, "axes.spines.right": False}):
        figure = Plot((column_count * width, row_count * height), layout="constrained")
        grid = figure.add_gridspec(row_count, column_count)
        return figure, [figure.add_subplot(grid[index]) for index in range(count)]


class _Line(NamedTuple):
    label: str
    color: tuple[float, ...]
    rows: pd.DataFrame


def _list_run_lines(table: pd.DataFrame) -> list[_Line]:
    """Return a line per model and seed. Beyond `MAX_LEGEND_RUNS`, a model's seeds share a label and a color."""
    runs = table.groupby(["model", "seed"], sort=False)
    seed_counts = table.groupby("model").seed.nunique()
    color_by_label: dict[str, tuple[float, ...]] = {}
    lines = []
    for (model, seed), rows in runs:
        if runs.ngroups <= MAX_LEGEND_RUNS:
            label = f"{model}, seed {seed}"
        elif seed_counts[model] > 1:
            label = f"{model}, each of {seed_counts[model]} seeds"
        else:
            label = model
        color = color_by_label.setdefault(label, COLORS[len(color_by_label) % len(COLORS)])
        lines.append(_Line(label, color, rows))
    return lines


def _add_legend(figure: Figure, ax: Axes) -> None:
    """Add a legend with each distinct label of `ax` once, in the grid's empty cell or else below the grid."""
    handles, labels = ax.get_legend_handles_labels()
    handle_by_label = dict(zip(labels, handles, strict=True))
    grid = ax.get_gridspec()
    assert grid is not None
    placement: dict[str, Any] = {"loc": "outside lower center", "ncols": 2}
    if len(figure.axes) < grid.nrows * grid.ncols:
        placement = {"loc": "center", "bbox_to_anchor": (0.76, 0.5 / grid.nrows)}
    wrapped_labels = [textwrap.fill(label, MAX_LEGEND_LINE_LENGTH) for label in handle_by_label]
    figure.legend(handle_by_label.values(), wrapped_labels, frameon=False, handlelength=1.2, **placement)


def _format_log_ticks(axis: Axis) -> None:
    """Label a logarithmic `axis` in decimal notation, with few enough ticks that the labels do not overlap."""
    if axis.get_scale() != "log":
        return
    low, high = axis.get_view_interval()
    axis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 300 * low else (1,)))
    axis.set_major_formatter("{x:g}")
    axis.set_minor_formatter(NullFormatter())


def learning_curves(history: pd.DataFrame, mark_best: bool = True) -> Plot:
    """Plot each run's training loss, validation loss and, unless it is constant, learning rate by epoch.

    Args:
        history: A row per run and epoch, such as `run.history` or `records.history`.
        mark_best: Whether a dot marks the epoch with the lowest validation loss.
    """
    titles = {"loss": "Training loss", "val_loss": "Validation loss", "learning_rate": "Learning rate"}
    if (history.groupby(["model", "seed"]).learning_rate.nunique() <= 1).all():
        del titles["learning_rate"]
    figure, axes = create_axes(len(titles))
    for label, color, rows in _list_run_lines(history):
        for ax, (column, title) in zip(axes, titles.items(), strict=True):
            ax.plot(rows.epoch, rows[column], color=color, label=label)
            ax.set(title=title, xlabel="Epoch", yscale="log")
            ax.xaxis.set_major_locator(MaxNLocator(integer=True))
            _format_log_ticks(ax.yaxis)
        if mark_best:
            best_row = rows.iloc[rows.val_loss.argmin()]
            axes[1].plot(best_row.epoch, best_row.val_loss, "o", color=color)
    _add_legend(figure, axes[0])
    return figure


def learning_curve_comparison(history: pd.DataFrame, published: pd.DataFrame) -> Plot:
    """Plot each model's mean over seeds by epoch, with the `published` values as crosses.

    Args:
        history: A row per run and epoch.
        published: The columns `model` and `epoch`, and one column of `history` for each subplot.
    """
    columns = list(published.columns.drop(["model", "epoch"]))
    figure, axes = create_axes(len(columns))
    for (model, rows), color in zip(history.groupby("model"), cycle(COLORS)):
        published_rows = published[published.model == model]
        for ax, column in zip(axes, columns, strict=True):
            ax.plot(rows.groupby("epoch")[column].mean(), color=color, label=f"{model}, measured mean")
            ax.plot(published_rows.epoch, published_rows[column], "x", color=color, label=f"{model}, published")
            ax.set(title=column.capitalize(), xlabel="Epoch")
    _add_legend(figure, axes[0])
    return figure


def confusion_matrices(predictions_by_title: Mapping[str, pd.DataFrame]) -> Plot:
    """Plot a confusion matrix for each prediction table. A cell's shade is its fraction of the true class."""
    figure, axes = create_axes(len(predictions_by_title), height=2.7)
    for ax, (title, predictions) in zip(axes, predictions_by_title.items(), strict=True):
        matrix = metrics.confusion_matrix(predictions.label, predictions.prediction, labels=[0, 1])
        class_sizes = matrix.sum(axis=1, keepdims=True).clip(min=1)
        fractions = pd.DataFrame(matrix / class_sizes, CLASSES, CLASSES)
        sns.heatmap(fractions, annot=matrix, fmt="d", cmap="Blues", vmin=0, vmax=1, cbar=False, square=True, ax=ax)
        accuracy = matrix.trace() / matrix.sum()
        ax.set(title=f"{title}\n{accuracy:.1%} correct", xlabel="Predicted", ylabel="True")
    return figure


def score_curves(predictions: pd.DataFrame) -> Plot:
    """Plot the ROC, precision-recall and calibration curves of each run in a prediction table."""
    figure, (roc_ax, precision_ax, calibration_ax) = create_axes(3)
    for label, color, rows in _list_run_lines(predictions):
        false_positive_rates, true_positive_rates, _ = metrics.roc_curve(rows.label, rows.probability)
        roc_ax.plot(false_positive_rates, true_positive_rates, color=color, label=label)
        precisions, recalls, _ = metrics.precision_recall_curve(rows.label, rows.probability)
        precision_ax.plot(recalls, precisions, color=color)
        observed_rates, predicted_rates = calibration_curve(
            rows.label, rows.probability, n_bins=CALIBRATION_BINS, strategy="uniform"
        )
        calibration_ax.plot(predicted_rates, observed_rates, ".-", color=color)
    for ax in (roc_ax, calibration_ax):
        ax.plot([0, 1], [0, 1], **REFERENCE_LINE_STYLE)
    roc_ax.set(title="ROC", xlabel="1 - specificity", ylabel="Sensitivity")
    precision_ax.set(title="Precision and recall", xlabel="Sensitivity", ylabel="Precision")
    calibration_ax.set(title="Calibration", xlabel="Predicted probability", ylabel="Fraction with pneumonia")
    _add_legend(figure, roc_ax)
    return figure


def error_curves(errors: pd.DataFrame) -> Plot:
    """Plot one network's mean squared error from the columns `epoch`, `train`, `validation` and `test`."""
    figure, (ax,) = create_axes(width=MAX_FIGURE_WIDTH, height=3.3)
    for subset, color in zip(("train", "validation", "test"), COLORS, strict=False):
        ax.plot(errors.epoch, errors[subset], color=color, label=subset)
    best_epoch = errors.epoch[errors.validation.idxmin()]
    ax.axvline(best_epoch, label="best epoch", **REFERENCE_LINE_STYLE)
    ax.set(xlabel="Epoch", ylabel="Mean squared error", yscale="log")
    _format_log_ticks(ax.yaxis)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.legend(frameon=False)
    return figure


def accuracy_boxplot(table: pd.DataFrame, by: str, published: float | None = None) -> Plot:
    """Plot the column `accuracy` as a box for each value of the column `by`, with a line at `published`."""
    figure, (ax,) = create_axes(width=MAX_FIGURE_WIDTH, height=1.2 + 0.5 * table[by].nunique())
    sns.boxplot(table, x="accuracy", y=by, orient="h", color=COLORS[9], width=0.55, fliersize=3, ax=ax)
    if published:
        ax.axvline(published, label=f"published: {published:.1%}", color=PUBLISHED_COLOR, linestyle="--")
        figure.legend(loc="outside upper right", frameon=False)
    ax.set(xlabel="Accuracy", ylabel="")
    ax.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    return figure


def class_scatter(table: pd.DataFrame, x: str, y: str, scale: str = "linear") -> Plot:
    """Plot the column `y` against the column `x` on a "linear" or "log" `scale`, colored by the column `label`."""
    figure, (ax,) = create_axes(width=MAX_FIGURE_WIDTH, height=4)
    for label, class_name in enumerate(CLASSES):
        ax.scatter(x, y, data=table[table.label == label], s=12, alpha=0.6, color=COLORS[label], label=class_name)
    ax.set(xlabel=x, ylabel=y, xscale=scale, yscale=scale)
    _format_log_ticks(ax.xaxis)
    _format_log_ticks(ax.yaxis)
    ax.legend(frameon=False)
    return figure


def score_intervals(table: pd.DataFrame, metric: str, published: pd.DataFrame | None = None) -> Plot:
    """Plot each model's mean and prediction interval, in one subplot per split.

    Args:
        table: The result of `interval_table(predictions, ["model", "split"])`.
        metric: The column of `table` to plot.
        published: The columns `model`, `split` and `metric`, to mark with crosses.
    """
    splits = list(table.split.unique())
    models = list(table.model.unique())
    figure, axes = create_axes(len(splits), width=MAX_FIGURE_WIDTH, height=0.9 + 0.25 * len(models))
    x_limits = (np.nanmin(table[metric].tolist()) - 0.02, 1.01)
    for ax, split in zip(axes, splits, strict=True):
        rows = table[table.split == split]
        means, lows, highs = np.array(rows[metric].tolist()).T
        positions = rows.model.map(models.index)
        ax.hlines(positions, lows, highs, color=MEASURED_COLOR, label=f"95% interval ({MIN_SEEDS}+ seeds)")
        ax.plot(means, positions, "o", color=MEASURED_COLOR, label="mean of the seeds")
        if published is not None:
            claims = published[(published.split == split) & published.model.isin(models)]
            ax.plot(claims[metric], claims.model.map(models.index), "x", color=PUBLISHED_COLOR, ms=8, label="published")
        ax.set_yticks(range(len(models)), models)
        ax.set(title=f"{split} split", xlim=x_limits, ylim=(len(models) - 0.5, -0.5))
        ax.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        ax.grid(axis="x", color="0.92")
    axes[-1].set(xlabel=metric.title())
    _add_legend(figure, axes[0])
    return figure


def forest_plot(findings: pd.DataFrame) -> Plot:
    """Plot the published value and the measured interval of each row of a findings table."""
    figure, (ax,) = create_axes(width=MAX_FIGURE_WIDTH, height=1.3 + 0.52 * len(findings))
    positions = np.arange(len(findings))
    ax.hlines(positions, findings.low, findings.high, color=MEASURED_COLOR)
    ax.plot(findings.ours, positions, "o", color=MEASURED_COLOR, label="measured, with 95% interval")
    ax.plot(findings.paper, positions, "x", color=PUBLISHED_COLOR, markersize=8, markeredgewidth=2, label="published")
    text_style: dict[str, Any] = {"transform": ax.get_yaxis_transform(), "fontsize": 9, "parse_math": False}
    for position, row in enumerate(findings.itertuples()):
        ax.text(0, position - 0.25, str(row.claim), **text_style)
        ax.text(1, position - 0.25, str(row.verdict), horizontalalignment="right", fontweight="bold", **text_style)
    ax.set(ylim=(len(findings) - 0.6, -0.7), yticks=[])
    ax.spines.left.set_visible(False)
    ax.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    ax.grid(axis="x", color="0.92")
    _add_legend(figure, ax)
    return figure


def image_grid(images: ArrayLike, titles: Sequence[str] = ()) -> Plot:
    """Show images in rows of up to three.

    Args:
        images: Values from 0 to 255, of shape (count, height, width) or (count, height, width, 1 or 3).
        titles: One for each image. Default: "normal" for the first half, and "pneumonia" for the second.
    """
    images = np.asarray(images)
    image_width = MAX_FIGURE_WIDTH / (2 if len(images) in (1, 2, 4) else 3)
    figure, axes = create_axes(len(images), width=image_width, height=image_width + 0.25)
    titles = titles or np.repeat(CLASSES, len(images) // 2).tolist()
    for ax, image, title in zip(axes, images, titles, strict=True):
        ax.imshow(np.squeeze(image), cmap="gray", vmin=0, vmax=255)
        ax.set_title(title, fontsize="medium", wrap=True)
        ax.set_axis_off()
    if not np.any(images):
        figure.supxlabel("Too few patients for an anonymous mean image")
    return figure


def class_means(means: np.ndarray) -> Plot:
    """Show the two images of `Dataset.class_means`, and their difference."""
    normal_mean, pneumonia_mean = means
    difference = pneumonia_mean.astype(int) - normal_mean
    titles = ["Mean normal", "Mean pneumonia", "Difference"]
    figure = image_grid([normal_mean, pneumonia_mean, np.zeros_like(normal_mean)], titles)
    limit = max(1, np.abs(difference).max())
    difference_image = figure.axes[2].imshow(difference, cmap="RdBu_r", vmin=-limit, vmax=limit)
    figure.colorbar(difference_image, label="Pneumonia minus normal\n(gray levels)", shrink=0.7)
    return figure


def overlay_heat_map(pixels: np.ndarray, heat_map: np.ndarray, limit: float | None = None) -> np.ndarray:
    """Tint a grayscale image red where `heat_map` is positive, and blue where it is negative.

    Args:
        pixels: The image, of shape (height, width).
        heat_map: A 2D array of any size, which is resized to the image.
        limit: The magnitude that gets the strongest tint. Default: the largest in `heat_map`.

    Returns:
        A uint8 array of shape (height, width, 3).
    """
    normalized = heat_map / (limit or np.abs(heat_map).max() or 1)
    resized = Image.fromarray(normalized.astype("float32")).resize(pixels.shape[::-1], Image.Resampling.BICUBIC)
    strength = np.asarray(resized).clip(-1, 1)[..., None]
    tint = np.where(strength > 0, POSITIVE_RGB, NEGATIVE_RGB)
    opacity = MAX_OVERLAY_OPACITY * np.abs(strength)
    return (pixels[..., None] * (1 - opacity) + tint * opacity).round().astype("uint8")


def mean_heat_maps(means: np.ndarray, heat_maps: pd.DataFrame) -> Plot:
    """Overlay each class's mean Grad-CAM map on its mean image, on one color scale.

    Args:
        means: The two images of `Dataset.class_means`.
        heat_maps: One model's rows of `records.heat_maps`.
    """
    limit = heat_maps.heat.abs().max() or 1
    images = []
    titles = []
    for mean, class_name, (_, cells) in zip(means, CLASSES, heat_maps.groupby("label"), strict=True):
        heat_map = cells.pivot(index="row", columns="column", values="heat").to_numpy()
        images.append(overlay_heat_map(mean, heat_map, limit))
        titles.append(f"Mean of {cells.images.iloc[0]} {class_name}")
    figure = image_grid(images, titles)
    colormap = LinearSegmentedColormap.from_list("heat", np.array([NEGATIVE_RGB, [128] * 3, POSITIVE_RGB]) / 255)
    color_scale = ScalarMappable(Normalize(-limit, limit), colormap)
    figure.colorbar(color_scale, ax=list(figure.axes), label="Evidence for pneumonia (logits)", shrink=0.8)
    return figure
