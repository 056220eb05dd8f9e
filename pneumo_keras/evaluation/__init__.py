"""Scores, intervals and verdicts from tables of predictions. Nothing here imports Keras."""

from pneumo_keras.evaluation.intervals import Estimate, interval_table, paired_difference, rerun_intervals, spread
from pneumo_keras.evaluation.metrics import score, score_each
from pneumo_keras.evaluation.predictions import prediction_table

__all__ = [
    "Estimate",
    "interval_table",
    "paired_difference",
    "prediction_table",
    "rerun_intervals",
    "score",
    "score_each",
    "spread",
]
