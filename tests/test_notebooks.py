"""The notebooks: their stored outputs, solutions, pinned recipes and parameters, and their use with standard tools."""

import ast
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import jupytext
import nbformat
import pytest
import tensorflow  # noqa: F401  # conftest.py creates two logical devices only if this is imported

from pneumo_keras.cli import main
from pneumo_keras.commands.new import TEMPLATE_DIRECTORY
from pneumo_keras.messages import InputError
from pneumo_keras.studies import find_study, list_studies, validate_parameters
from pneumo_keras.studies.runner import execute_notebook

for_each_study = pytest.mark.parametrize("study", list_studies().values(), ids=list_studies())

SCRIPTS = {name: study.source for name, study in list_studies().items()} | {
    "template": TEMPLATE_DIRECTORY / "notebook.py"
}
for_each_script = pytest.mark.parametrize("script", SCRIPTS.values(), ids=SCRIPTS)

# For each exercise, in order: text in its solution, and a plausible mistake that the solution's check must detect.
MISTAKES = {
    "data-audit": [
        ("images_per_patient.idxmax()", "images_per_patient.idxmin()"),
        ("np.argmax(accuracies)", "np.argmax(true_positive_rates - false_positive_rates)"),
    ],
    "texture-mlp": [
        ("splits == TEST", "splits == TRAIN"),
        ("validation_MSE.idxmin()", "test_accuracy.idxmax()"),
    ],
    "small-cnn": [
        ("""'validation'"), 0.99""", """'test'"), 0.99"""),
        ("find_threshold(unweighted_run", "find_threshold(weighted_run"),
        ("augmentation=None", "augmentation=build_augmentation"),
    ],
    "densenet": [
        ('"balanced_accuracy"', '"accuracy"'),
        ("axes=2", "axes=1"),
    ],
    "efficientnet": [
        ("[1, 0, 1, 0]", "[1, 1, 1, 0]"),
        ("normal(0, 10,", "normal(0, 10 / 255,"),
    ],
    "robust-cnn": [
        ("sensitivities >= 0.99", "sensitivities >= 0.9"),
        ("images[:, :, ::-1]", "images[:, ::-1]"),
    ],
    "comparison": [
        ("probability.mean()", "prediction.mean()"),
        (".image]).all()", ".image]).any()"),
    ],
}
# Parts of these studies' solutions need a trained model, so they also run on the synthetic images.
DEMO_PARAMETERS = {
    "small-cnn": {"image_size": 16, "compare_grouped": False},
    "densenet": {"image_size": 32, "compare_splits": False, "compare_settings": False},
    "efficientnet": {"image_size": 32, "compare_splits": False},
    "robust-cnn": {"image_size": 32, "compare_splits": False},
}
TRAINING_MISTAKE = MISTAKES["small-cnn"][2]  # the only one whose check needs a trained model


def get_tags(cell):
    return cell.metadata.get("tags", [])


def list_cell_contents(notebook):
    return [(cell.cell_type, cell.source, get_tags(cell)) for cell in notebook.cells]


def read_solutions(study):
    return (study.source.parent / "solutions" / study.source.name).read_text()


def run_solutions(study, parameters, mistakes):
    """Run the notebook and its solutions, and then require an AssertionError from the solutions with each mistake."""
    notebook = study.read_notebook()
    notebook.cells = [cell for cell in notebook.cells if "interactive" not in get_tags(cell)]
    solutions = read_solutions(study)
    sources = [solutions]
    for correct_text, wrong_text in mistakes:
        wrong_solutions = solutions.replace(correct_text, wrong_text)
        sources.append(
            f"import pytest\nwith pytest.raises(AssertionError):  # {wrong_text}\n    exec({wrong_solutions!r})"
        )
    notebook.cells += [nbformat.v4.new_code_cell(source) for source in sources]
    return execute_notebook(study, notebook, parameters, None)


def run_module(*arguments, cwd):
    search_path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = os.environ | {"PATH": search_path}
    command = [sys.executable, "-m", *arguments]
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, check=False)


@for_each_study
def test_ipynb_matches_script_and_stores_outputs(study):
    notebook = nbformat.read(study.source.with_suffix(".ipynb"), as_version=4)
    assert list_cell_contents(notebook) == list_cell_contents(study.read_notebook()), "run `make references`"

    code_cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert all(cell.execution_count for cell in code_cells)
    assert sum(bool(cell.outputs) for cell in code_cells) >= 10

    compared_text = json.dumps([cell for cell in notebook.cells if "interactive" not in get_tags(cell)])
    assert "Recorded results" in compared_text
    assert "nbval-" not in compared_text
    assert "Three images of each class" not in compared_text


@for_each_script
def test_report_has_the_sections_of_a_replication_paper(script):
    cells = [cell for cell in jupytext.read(script).cells if "not-in-reports" not in get_tags(cell)]
    markdown = "\n".join(cell.source for cell in cells if cell.cell_type == "markdown")
    assert re.findall(r"(?m)^## (.*)", markdown) == ["Claims", "Method and deviations", "Results", "Discussion"]


@for_each_script
def test_every_figure_has_a_name_title_and_caption(script):
    calls = [node for node in ast.walk(ast.parse(script.read_text())) if isinstance(node, ast.Call)]
    plot_calls = [call for call in calls if re.fullmatch(r"plots\.\w+", ast.unparse(call.func))]
    titled_calls = [call for call in calls if ast.unparse(call.func).endswith(".titled")]
    assert plot_calls
    assert [len(call.args) for call in titled_calls] == [3] * len(plot_calls)


@for_each_study
def test_stored_outputs_have_no_unformatted_table_or_missing_value(study):
    notebook = nbformat.read(study.source.with_suffix(".ipynb"), as_version=4)
    cells = [cell for cell in notebook.cells if "interactive" not in get_tags(cell)]
    outputs = [output.get("data", {}) for cell in cells for output in cell.get("outputs", ())]
    assert not [output for output in outputs if 'class="dataframe"' in output.get("text/html", "")]
    markdown = "\n".join(output.get("text/markdown", "") for output in outputs)
    assert not re.findall(r"\b(?:nan|NaN|None|True|False)\b(?! (?:positive|negative))|np\.\w+\(", markdown)


@pytest.mark.parametrize("study_name", ["texture-mlp", "small-cnn", "densenet", "efficientnet"])
def test_each_paper_has_a_citation(study_name):
    config = find_study(study_name).config
    assert all(config[field] for field in ("citation", "short_citation", "method"))
    assert config["url"].startswith("https://")


@for_each_study
def test_every_exercise_has_a_solution_and_a_tested_mistake(study):
    number_pattern = re.compile(r"^# (\d)\. ", re.MULTILINE)
    exercise_numbers = number_pattern.findall(study.source.read_text().partition("## Exercises")[2])
    assert len(exercise_numbers) in (2, 3)

    solutions = read_solutions(study)
    assert number_pattern.findall(solutions) == exercise_numbers
    sections = number_pattern.split(solutions)[2::2]
    for section, (correct_text, _) in zip(sections, MISTAKES[study.name], strict=True):
        assert section.count(correct_text) == 1
        assert solutions.count(correct_text) == 1


@pytest.mark.slow
@for_each_study
def test_solution_checks_pass_on_records_and_detect_mistakes(study):
    mistakes = [mistake for mistake in MISTAKES[study.name] if mistake != TRAINING_MISTAKE]
    run_solutions(study, {}, mistakes)


@pytest.mark.slow
@pytest.mark.parametrize("study_name", DEMO_PARAMETERS)
def test_solution_checks_pass_on_demo_and_detect_mistakes(study_name):
    parameters = {"data": "demo", "epochs": 1} | DEMO_PARAMETERS[study_name]
    mistakes = [mistake for mistake in MISTAKES[study_name] if mistake == TRAINING_MISTAKE]
    run_solutions(find_study(study_name), parameters, mistakes)


@for_each_study
def test_notebook_matches_pinned_recipe(study):
    assert study.defaults.get("data", "recorded") == "recorded"
    assert study.claims
    if study.name not in ("data-audit", "comparison"):  # these train nothing
        assert study.config["definition_checksum"] == study.definition_checksum, "see `make recipes` in the manual"
        assert study.pinned_defaults == study.training_defaults, "see `make recipes` in the manual"


@pytest.mark.slow
@pytest.mark.parametrize("study_name", ["small-cnn", "efficientnet"])
def test_plain_keras_cell_is_self_contained_and_uses_mirrored_strategy(study_name, capsys):
    [source] = [cell for cell in find_study(study_name).get_cell_sources("interactive") if "model.fit(" in cell]
    namespace = {}
    exec(source, namespace)

    epoch_logs = namespace["epoch_logs"]
    assert namespace["model"].distribute_strategy.num_replicas_in_sync == 2
    assert epoch_logs.notna().all(axis=None)
    assert epoch_logs.loss.iloc[-1] < epoch_logs.loss.iloc[0]
    assert "synthetic images" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [("learning_rate", "1e-4", 1e-4), ("seeds", "0,1", [0, 1]), ("seeds", 3, [3]), ("quick", "false", False)],
)
def test_validate_parameters_converts_papermill_values(name, value, expected):
    namespace = find_study("small-cnn").defaults | {name: value}
    validate_parameters("small-cnn", namespace)
    assert repr(namespace[name]) == repr(expected)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"epochs": "many"}, "'epochs' takes a whole number"),
        ({"image_size": 8}, "image_size must be at least 16"),
        ({"In": ["", "epochs = None", "# Parameters\nepoch = 3\n"]}, "Unknown parameter 'epoch'"),
    ],
)
def test_validate_parameters_names_invalid_parameter(overrides, message):
    with pytest.raises(InputError, match=message):
        validate_parameters("small-cnn", find_study("small-cnn").defaults | overrides, image_size=16)


@pytest.fixture
def copied_study(tmp_path):
    main(["notebooks", str(tmp_path)])
    return list_studies(tmp_path)["data-audit"]


def append_cell(path):
    notebook = jupytext.read(path)
    notebook.cells.append(nbformat.v4.new_code_cell("print(1)"))
    jupytext.write(notebook, path)
    later_time = path.stat().st_mtime + 10
    os.utime(path, (later_time, later_time))


def test_validate_accepts_unedited_copy(copied_study, capsys):
    copied_study.validate()
    assert not capsys.readouterr().err


def test_validate_rejects_ipynb_newer_than_script(copied_study):
    append_cell(copied_study.source.with_suffix(".ipynb"))
    with pytest.raises(InputError, match=r"00_data_audit\.ipynb is newer.*jupytext --to py:percent"):
        copied_study.validate()


def test_validate_warns_of_script_newer_than_ipynb(copied_study, capsys):
    append_cell(copied_study.source)
    copied_study.validate()
    assert "jupytext --to ipynb --update" in capsys.readouterr().err


@pytest.mark.slow
def test_nbval_fails_only_on_cells_with_changed_verdict(copied_study, tmp_path):
    claims_path = copied_study.paper_directory / "claims.toml"
    claims_path.write_text(claims_path.read_text().replace('printed = "5,863"', 'printed = "5,863"\nrounded_to = 100'))
    process = run_module("pytest", "--nbval", "notebooks/00_data_audit.ipynb", cwd=tmp_path)
    assert re.search(r"2 failed, \d+ passed", process.stdout), process.stdout  # the verdicts and the abstract
    assert "5 reproduced" in process.stdout, process.stdout


@pytest.mark.slow
def test_papermill_sets_parameters_and_shows_progress_without_stderr(tmp_path):
    main(["notebooks", str(tmp_path)])
    options = "-p data demo -p epochs 2 -p image_size 16 -p seeds 1,2 -p compare_unweighted false -p quick false"
    process = run_module("papermill", "notebooks/02_small_cnn.ipynb", "out.ipynb", *options.split(), cwd=tmp_path)
    assert process.returncode == 0, process.stderr
    assert "unknown parameter" not in process.stderr

    code_cells = [cell for cell in nbformat.read(tmp_path / "out.ipynb", as_version=4).cells if "outputs" in cell]
    assert not [output for cell in code_cells for output in cell.outputs if output.get("name") == "stderr"]
    [training_cell] = [cell for cell in code_cells if "report.train(" in cell.source]
    *progress_outputs, origin, models_table = training_cell.outputs
    log_text = "".join(output.get("text", "") for output in progress_outputs)
    assert "seed 2: training" in log_text
    assert "\r" not in log_text
    # A bar appears only if its run is slow enough, and then updates a single output.
    bars = [output.data["text/plain"] for output in progress_outputs if output.output_type == "display_data"]
    assert sum("seed 2" in bar for bar in bars) <= 1
    assert "synthetic images" in origin.data["text/markdown"]
    assert "2 newly trained" in origin.data["text/markdown"]
    assert models_table.data["text/markdown"].count("official") == 2
