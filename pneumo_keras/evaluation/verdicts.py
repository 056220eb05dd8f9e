"""Compare each claim with the measured results, and judge it by the rule of its `kind`."""

import json
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pneumo_keras.evaluation.claims import Claim
from pneumo_keras.evaluation.intervals import (
    MIN_SEEDS,
    Estimate,
    compute_prediction_interval,
    compute_selection_interval,
    count_test_images,
    score_seeds,
)
from pneumo_keras.evaluation.metrics import BOUNDED_METRICS, get_metric_range
from pneumo_keras.messages import InputError

FINDING_COLUMNS = [
    "claim",
    "paper",
    "ours",
    "low",
    "high",
    "verdict",
    "reason",
    "seeds",
    "seed_values",
    "seeds_reaching",
]
CLAIM_VERDICTS = ("reproduced", "exceeded", "depends on settings", "inconclusive", "not reproduced", "not tested")
VERDICTS = (*CLAIM_VERDICTS, "reported", "met", "missed")
MAX_INTERVAL_WIDTH = 0.10  # a wider interval is consistent with too many values to confirm a claim
ASSUMED_SETTINGS = "the assumed settings"


class Grid(NamedTuple):
    """The usual `choices` for each setting that a paper leaves open, and the records' `models` table."""

    choices: Mapping[str, Sequence[object]]
    models: pd.DataFrame

    @property
    def size(self) -> int:
        """The number of combinations of choices."""
        return math.prod(map(len, self.choices.values()))

    def list_variations(self, model: str, split: str) -> list[str]:
        """Return the model names under which `model` was run on `split` with other choices than the assumed ones."""
        runs = self.models.reindex(columns=["model", "split", "varies", *self.choices])
        is_on_grid = runs[list(self.choices)].notna().any(axis=1)
        return sorted(set(runs.model[is_on_grid & (runs.varies == model) & (runs.split == split)]))


class Reruns(NamedTuple):
    """A claim's metric for each seed of one model, and their mean with its unclipped interval, if it has one."""

    seed_values: np.ndarray
    estimate: Estimate


def compute_findings(
    claims: Sequence[Claim],
    predictions: pd.DataFrame,
    measured: Mapping[str, float | str],
    withheld: str = "",
    grid: Grid | None = None,
    remarks: Mapping[str, str] | None = None,
) -> pd.DataFrame:
    """Return the table of `findings.csv`, with a row for each claim.

    `predictions` holds the reruns, and the rows of any model that a claim names as its `released_model`.
    `measured` maps each claim without predictions to its measured value, or to the reason why it has none.
    `withheld` is a reason to show the values and judge nothing.
    `remarks` maps a model to a sentence for each verdict on its predictions, such as a difference from the paper.
    """
    if unknown_names := set(measured) - {claim.name for claim in claims}:
        raise ValueError(f"Measured, but not in claims.toml: {', '.join(sorted(unknown_names))}")
    grid = grid or Grid({}, pd.DataFrame())
    rows = []
    for claim in claims:
        measurement = measured.get(claim.name, "This run did not measure it.")
        estimate = Estimate(math.nan if isinstance(measurement, str) else float(measurement))
        by_setting = _score_settings(claim, predictions, grid)
        reruns = by_setting.get(ASSUMED_SETTINGS)
        if reruns:
            estimate = reruns.estimate

        if withheld or math.isnan(estimate.value) or claim.kind == "statement":
            verdict, reason, notes = "not tested", withheld or str(measurement), []
        elif reruns and claim.kind != "informational":
            verdict, reason = _judge_reruns(claim, by_setting, grid)
            notes = [claim.note, (remarks or {}).get(claim.model, "")]
        else:
            verdict, reason = judge_claim(claim, estimate)
            notes = [claim.note]
        if claim.kind == "rate" and claim.released_model and not withheld:
            released_value = _score_released_model(claim, predictions)
            if released_verdict := _judge_released_model(claim, released_value, by_setting, grid.size):
                verdict, reason = released_verdict
            notes.insert(0, _describe_released_model(claim, released_value, estimate))
        reason = " ".join(filter(None, [reason, *notes]))

        value, low, high = _clip_estimate(claim, estimate)
        row = {"claim": claim.name, "paper": claim.value, "ours": value, "low": low, "high": high}
        rows.append(row | {"verdict": verdict, "reason": reason} | _describe_seeds(claim, reruns))
    return pd.DataFrame(rows, columns=FINDING_COLUMNS)


def withhold_bound_verdicts(claims: Sequence[Claim], findings: pd.DataFrame) -> pd.DataFrame:
    """Return `findings` without a verdict on any bound or goal, which a few runs on one machine cannot settle."""
    is_bound = findings.claim.isin([claim.name for claim in claims if claim.kind in ("bound", "goal")])
    is_withheld = is_bound & (findings.verdict != "not tested")
    findings = findings.copy()
    findings.loc[is_withheld, "verdict"] = "not tested"
    findings.loc[is_withheld, "reason"] = f"With fewer than {MIN_SEEDS} seeds, the reference verdict stands."
    return findings


def judge_claim(claim: Claim, estimate: Estimate) -> tuple[str, str]:
    """Return the verdict and its reason. For a `rate` or `best-of` claim, `estimate` needs an unclipped interval."""
    if claim.kind == "informational":
        return "reported", ""
    if claim.kind == "exact":
        if claim.matches(estimate.value):
            return "reproduced", "Agrees to the printed digits."
        return "not reproduced", "Differs in the printed digits."
    if claim.kind == "choice":  # estimate.value is the fraction of repeated comparisons that the paper's choice won
        if estimate.value > 0.5:
            return "reproduced", "It wins most of our rounds."
        if estimate.value < 0.05:
            return "not reproduced", "It wins under 5% of our rounds."
        return "inconclusive", "It can win one round, as in the paper, but it does not win most."
    is_better = estimate.value > claim.value if claim.better == "higher" else estimate.value < claim.value
    if claim.kind == "goal":
        return "met" if is_better else "missed", ""
    if claim.kind == "bound":
        return ("reproduced", "The bound holds.") if is_better else ("not reproduced", "The bound does not hold.")

    position = _describe_position(claim, estimate, claim.value)
    if not estimate.low - claim.tolerance <= claim.value <= estimate.high + claim.tolerance:
        return "exceeded" if is_better else "not reproduced", f"The published value is {position}."
    if estimate.low <= claim.value <= estimate.high:
        reason = f"The published value is {position}"
    else:
        reason = f"The published value is {position} by less than its rounding"
    width = estimate.high - estimate.low
    if width > MAX_INTERVAL_WIDTH:
        clipping = "" if _clip_estimate(claim, estimate) == estimate else " before clipping"
        return "inconclusive", f"{reason}, but the interval is {100 * width:.1f} points wide{clipping}."
    return "reproduced", f"{reason}."


def _judge_reruns(claim: Claim, by_setting: Mapping[str, Reruns], grid: Grid) -> tuple[str, str]:
    """Judge a claim that is computed from predictions, and so depends on the seed."""
    reruns = by_setting[ASSUMED_SETTINGS]
    seed_count = len(reruns.seed_values)
    if seed_count < MIN_SEEDS:
        return "not tested", f"A verdict needs at least {MIN_SEEDS} seeds, and these results have {seed_count}."
    if claim.kind == "rate" and grid.choices:
        complete_settings = {name: runs for name, runs in by_setting.items() if runs.estimate.has_interval}
        return _judge_settings(claim, complete_settings, grid.size)
    return judge_claim(claim, reruns.estimate)


def _judge_released_model(
    claim: Claim, released_value: float | None, by_setting: Mapping[str, Reruns], grid_size: int
) -> tuple[str, str] | None:
    """Return the verdict that the released model decides and its reason, or None if the reruns decide."""
    if released_value is None:
        return None
    if claim.matches(released_value):
        return "reproduced", "The released model matches the published value."
    if sum(reruns.estimate.has_interval for reruns in by_setting.values()) < grid_size:
        return None
    all_values = np.concatenate([[released_value], *(reruns.seed_values for reruns in by_setting.values())])
    if claim.count_reaching(all_values):
        return None
    return "not reproduced", (
        "Neither the released model nor any rerun reaches the published value; "
        "the authors may have evaluated another model."
    )


def _judge_settings(claim: Claim, by_setting: Mapping[str, Reruns], grid_size: int) -> tuple[str, str]:
    """Combine the verdicts of the settings that have an interval. `not reproduced` needs all `grid_size` settings."""
    settings_by_verdict = defaultdict(list)
    for setting, reruns in by_setting.items():
        _, low, high = _clip_estimate(claim, reruns.estimate)
        reaching = f"{claim.count_reaching(reruns.seed_values)} of {len(reruns.seed_values)} seeds reach it"
        verdict, _ = judge_claim(claim, reruns.estimate)
        settings_by_verdict[verdict].append(f"{setting} ({claim.format(low)} to {claim.format(high)}, {reaching})")
    sentences = [f"{verdict.capitalize()} with: {'; '.join(names)}." for verdict, names in settings_by_verdict.items()]
    verdict = "depends on settings" if len(settings_by_verdict) > 1 else next(iter(settings_by_verdict))

    missing_count = grid_size - len(by_setting)
    if missing_count > 0:
        sentences.insert(
            0, f"Not run, or run with under {MIN_SEEDS} seeds: {missing_count} of the {grid_size} usual settings."
        )
        if verdict == "not reproduced":
            verdict = "inconclusive"
    return verdict, " ".join(sentences)


def _select_rows(claim: Claim, predictions: pd.DataFrame, model: str) -> pd.DataFrame:
    rows = predictions[(predictions.model == model) & (predictions.split == claim.split)]
    return rows if claim.subset == "all" else rows[rows.subset == claim.subset]


def _score_settings(claim: Claim, predictions: pd.DataFrame, grid: Grid) -> dict[str, Reruns]:
    """Return the reruns of `claim.model` by setting, for the settings that have predictions."""
    models = {ASSUMED_SETTINGS: claim.model}
    if claim.kind == "rate":
        for model in grid.list_variations(claim.model, claim.split):
            models[model.removeprefix(f"{claim.model}, ")] = model
    by_setting = {setting: _score_reruns(claim, predictions, model) for setting, model in models.items()}
    return {setting: reruns for setting, reruns in by_setting.items() if reruns}


def _score_reruns(claim: Claim, predictions: pd.DataFrame, model: str) -> Reruns | None:
    """Return None if `claim` has no metric, or `model` has no rows for its split and subset."""
    if not claim.metric:
        return None
    rows = _select_rows(claim, predictions, model)
    if rows.empty:
        return None
    values = score_seeds(rows, claim.metric)
    if claim.kind in ("rate", "goal"):
        return Reruns(values, compute_prediction_interval(values, count_test_images(rows)))
    if claim.kind == "best-of":
        return Reruns(values, compute_selection_interval(values))
    return Reruns(values, Estimate(float(values.mean())))


def _score_released_model(claim: Claim, predictions: pd.DataFrame) -> float | None:
    values = score_seeds(_select_rows(claim, predictions, claim.released_model), claim.metric)
    if len(values) > 1:
        raise InputError(
            f"Claim '{claim.name}': released_model '{claim.released_model}' must have one run, but has {len(values)}."
        )
    return float(values[0]) if len(values) else None


def _describe_released_model(claim: Claim, released_value: float | None, estimate: Estimate) -> str:
    if released_value is None:
        return "The authors' released model was not scored."
    text = f"The authors' released model scores {claim.format(released_value)}"
    if not estimate.has_interval:
        return f"{text}."
    return f"{text}, {_describe_position(claim, estimate, released_value)} of the reruns."


def _describe_seeds(claim: Claim, reruns: Reruns | None) -> dict[str, Any]:
    """Return the columns `seeds`, `seed_values` and `seeds_reaching`, where they apply."""
    if not reruns:
        return {"seeds": 0}
    values = reruns.seed_values
    columns = {"seeds": len(values), "seed_values": json.dumps([float(f"{value:.12g}") for value in values])}
    if claim.kind in ("rate", "best-of"):
        columns["seeds_reaching"] = claim.count_reaching(values)
    return columns


def _describe_position(claim: Claim, estimate: Estimate, value: float) -> str:
    interval = "the 95% prediction interval" if claim.kind == "rate" else "the central 95% of the repeated selections"
    if value > estimate.high:
        return f"above {interval}"
    if value < estimate.low:
        return f"below {interval}"
    return f"inside {interval}"


def _clip_estimate(claim: Claim, estimate: Estimate) -> Estimate:
    return estimate.clip(*get_metric_range(claim.metric)) if claim.metric in BOUNDED_METRICS else estimate
