"""Each study learns the task of the synthetic images, and the solutions to its exercises pass on them."""

import nbformat
import pytest

from pneumo_keras.evaluation import score_groups
from pneumo_keras.reporting.records import Records
from pneumo_keras.studies import list_studies
from pneumo_keras.studies.runner import execute_notebook

STUDIES = {name: study for name, study in list_studies().items() if study.role != "summary"}
# A randomly initialized backbone gives weak features, so its head needs more epochs than the demo's default.
# Additional splits and settings would only add time.
PARAMETER_OVERRIDES = {
    "densenet": {"epochs": 100, "learning_rate": 0.01, "momentum": 0.9, "compare_settings": False},
    "efficientnet": {"epochs": 20, "compare_splits": False},
    "small-cnn": {"compare_grouped": False},
}


@pytest.mark.parametrize("study", STUDIES.values(), ids=STUDIES)
@pytest.mark.slow
def test_study_learns_synthetic_task_and_solutions_pass(study, tmp_path):
    notebook = study.read_notebook()
    notebook.cells = [cell for cell in notebook.cells if "interactive" not in cell.metadata.get("tags", ())]
    solutions_path = study.source.parent / "solutions" / study.source.name
    notebook.cells.append(nbformat.v4.new_code_cell(solutions_path.read_text()))

    execute_notebook(study, notebook, {"data": "demo"} | PARAMETER_OVERRIDES.get(study.name, {}), tmp_path)

    records = Records.read(tmp_path)
    assert records.provenance["kind"] == "demo"
    assert set(records.findings.verdict) == {"not tested"}
    scores = score_groups(records.select("predictions", subset="test"), ["model", "split"], "auc")
    # The texture features of the model "as described" cover little of the synthetic lungs.
    assert scores.auc[scores.model != "as described"].min() > 0.7, scores
