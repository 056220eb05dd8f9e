"""Markdown tables that compare models on the same test images."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from pneumo_keras.evaluation import HEADLINE_METRICS
from pneumo_keras.evaluation.intervals import MIN_SEEDS, compute_prediction_interval, count_test_images, score_seeds
from pneumo_keras.reporting.tables import NUMBER_FORMATS, describe_accelerators, escape_markdown, format_readable_table
from pneumo_keras.reporting.templating import render_template

DETAIL_METRICS = ("sensitivity", "specificity", "auc")

_seed_values_cache: dict[tuple[str, bytes], np.ndarray] = {}


@dataclass(frozen=True)
class ModelRanking:
    """The models to rank on the same test images."""

    test_predictions: pd.DataFrame
    runs: pd.DataFrame  # the `models` table
    caveat: str
    images: str  # the description of the dataset
    reference_studies: list[str]  # the studies whose runs come from the reference results
    reference_images: str  # the description of their dataset


def format_model_ranking(ranking: ModelRanking) -> str:
    """Return the Markdown section that ranks the models."""
    runs_by_model = ranking.runs.groupby("model", sort=False)
    return render_template(
        "model_ranking.md.j2",
        ranking=ranking,
        accelerators={model: describe_accelerators(runs) for model, runs in runs_by_model},
        tables=format_model_tables(ranking.test_predictions),
        min_seeds=MIN_SEEDS,
    ).strip()


def format_model_tables(test_predictions: pd.DataFrame) -> list[str]:
    """Return Markdown for each model's accuracy on each split, and its other scores on the official or first split."""
    splits = sorted(set(test_predictions.split), key=lambda split: (split != "official", split))
    main_predictions = dict(list(test_predictions[test_predictions.split == splits[0]].groupby("model", sort=False)))
    ranked_models = sorted(main_predictions, key=lambda model: -_score_runs(main_predictions[model], "accuracy").mean())

    models = list(dict.fromkeys([*ranked_models, *test_predictions.model.unique()]))
    accuracies = pd.DataFrame("not run", index=models, columns=splits)
    for (model, split), predictions in test_predictions.groupby(["model", "split"]):
        seed_count = predictions.seed.nunique()
        seeds = "1 seed" if seed_count == 1 else f"{seed_count} seeds"
        accuracies.loc[model, split] = f"{_format_score(predictions, 'accuracy')}, {seeds}"
    return [
        format_readable_table(accuracies.rename(columns="Accuracy, {} split".format).reset_index(names="model")),
        f"### On the {escape_markdown(splits[0])} split",
        _format_score_table({model: main_predictions[model] for model in ranked_models}, DETAIL_METRICS),
    ]


def format_external_table(predictions: pd.DataFrame) -> str:
    """Return a Markdown table of each model's scores in `predictions`, which are those of one external dataset."""
    return _format_score_table(dict(list(predictions.groupby("model", sort=False))), HEADLINE_METRICS)


def _format_score_table(predictions_by_model: Mapping[Any, pd.DataFrame], metrics: Sequence[str]) -> str:
    rows = [
        [model, predictions.seed.nunique(), *(_format_score(predictions, metric) for metric in metrics)]
        for model, predictions in predictions_by_model.items()
    ]
    return format_readable_table(pd.DataFrame(rows, columns=["model", "seeds", *metrics]))


def _format_score(predictions: pd.DataFrame, metric: str) -> str:
    """Return the mean over seeds with its prediction interval or, if it has none, with the value of each seed."""
    format_spec = NUMBER_FORMATS[metric]

    def format_numbers(values: Iterable[float], separator: str) -> str:
        return separator.join(format(value, format_spec).removesuffix("%") for value in values)

    seed_values = _score_runs(predictions, metric)
    estimate = compute_prediction_interval(seed_values, count_test_images(predictions)).clip(0, 1)
    mean = format(estimate.value, format_spec)
    if estimate.has_interval:
        return f"{mean} ({format_numbers([estimate.low, estimate.high], ' to ')})"
    if len(seed_values) == 1:
        return mean
    return f"{mean} ({format_numbers(sorted(seed_values), ', ')})"


def _score_runs(predictions: pd.DataFrame, metric: str) -> np.ndarray:
    """Return `score_seeds` from a cache, because a command rewrites the scoreboard after each of its studies."""
    values = predictions[["seed", "label", "probability", "prediction"]].to_numpy(float)
    key = (metric, hashlib.sha256(values.tobytes()).digest())
    if key not in _seed_values_cache:
        _seed_values_cache[key] = score_seeds(predictions, metric)
    return _seed_values_cache[key]
