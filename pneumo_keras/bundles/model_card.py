"""Render a bundle's model card from its metadata."""

from typing import Any

import pandas as pd

from pneumo_keras.data import trimming
from pneumo_keras.evaluation import Estimate
from pneumo_keras.reporting.templating import render_template


def render_model_card(metadata: dict[str, Any]) -> str:
    """Return the model card as Markdown."""
    score_table = pd.DataFrame([{"subset": subset, **scores} for subset, scores in metadata["scores"].items()])
    return render_template(
        "model_card.md.j2",
        bundle=metadata,
        score_table=score_table,
        adaptation=format_adaptation(metadata),
        trimming=trimming,
    )


def format_adaptation(metadata: dict[str, Any]) -> str:
    """Return the test metrics before and after fine-tuning as Markdown, or "" if the model was not fine-tuned."""
    if not metadata.get("adaptation"):
        return ""
    differences = {}
    rows = []
    for metric, values in metadata["adaptation"].items():
        differences[metric] = Estimate(values["difference"], values["low"], values["high"])
        rows.append([metric, values["before"], values["after"], f"{differences[metric]:+.3f}"])
    columns = ["metric", "before", "after", "difference (95% patient bootstrap interval)"]
    markdown = render_template(
        "adaptation.md.j2",
        image_count=metadata["scores"]["test"]["images"],
        accuracy_difference=differences["accuracy"],
        metric_table=pd.DataFrame(rows, columns=columns),
    )
    return markdown.rstrip()
