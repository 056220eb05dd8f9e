"""Execute the named notebooks, or all, on the reference results, and store the outputs that nbval compares."""

import sys
from multiprocessing.pool import ThreadPool

import nbformat

from pneumo_keras.reporting.render import strip_execution_metadata
from pneumo_keras.studies import find_study, list_studies
from pneumo_keras.studies.runner import execute_notebook


def refresh_notebook(study_name):
    """Execute a study's script, and write the result to its paired `.ipynb`."""
    study = find_study(study_name)
    notebook = execute_notebook(study, study.read_notebook(), {}, None)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    stderr_outputs = [output for output in outputs if output.get("name") == "stderr"]
    assert not stderr_outputs, f"{study_name} writes to stderr, which Jupyter shows as a warning: {stderr_outputs}"
    strip_execution_metadata(notebook)
    notebook.metadata.get("jupytext", {}).pop("text_representation", None)  # as `jupytext --sync` does
    nbformat.write(nbformat.from_dict(notebook), study.source.with_suffix(".ipynb"))


with ThreadPool(2) as pool:
    pool.map(refresh_notebook, sys.argv[1:] or list_studies(), chunksize=1)
