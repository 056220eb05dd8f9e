"""A study from `pneumo new` is compared with the reference studies."""

import re
import shutil

import pytest

from pneumo_keras import new
from pneumo_keras.cli import main
from pneumo_keras.paths import REFERENCE_REPORTS_DIRECTORY
from pneumo_keras.studies import Results, find_study
from pneumo_keras.studies.runner import run_study


@pytest.fixture
def studies_root(tmp_path, monkeypatch):
    root_directory = tmp_path / "studies"
    main(["notebooks", str(root_directory)])
    monkeypatch.setenv("PNEUMO_STUDIES", str(root_directory))
    return root_directory


@pytest.mark.parametrize("name", ["small-cnn", "My Paper", "../up", "demo", "full-2"])
def test_invalid_reserved_or_existing_name_is_rejected(studies_root, name):
    expected_paths = sorted(studies_root.rglob("*"))
    assert main(["new", name]) == 2
    assert sorted(studies_root.rglob("*")) == expected_paths


@pytest.mark.usefixtures("studies_root")
@pytest.mark.parametrize("start", [None, "small-cnn", "densenet", "efficientnet", "robust-cnn"])
def test_new_study_uses_its_own_name_and_cites_no_paper(start):
    study = new("second-try", start=start)
    study_names = re.findall(r'(?:Report|find_current_study|validate_parameters)\(\s*"(.*?)"', study.source.read_text())
    assert set(study_names) == {"second-try"}
    assert study.title == "second-try"
    assert not study.config.keys() & {"citation", "short_citation", "url", "method"}


@pytest.mark.usefixtures("studies_root")
def test_copy_keeps_variables_that_are_named_like_config_fields():
    assignments = 'title = "Scores"\nmethod = "bilinear"\n'
    source = find_study("small-cnn").source
    source.write_text(f"{source.read_text()}\n# %%\n{assignments}")
    assert assignments in new("second-try", start="small-cnn").source.read_text()


@pytest.mark.slow
@pytest.mark.usefixtures("studies_root")
def test_copied_study_is_compared_separately_and_changes_no_finding(tmp_path):
    study = new("my-paper", start="robust-cnn")
    assert 'Report("my-paper"' in study.source.read_text()
    assert not study.is_pinned
    assert study.defaults["data"] == "demo"

    output_directory = tmp_path / "out"
    # The original's records substitute for a full run of the copy.
    shutil.copytree(REFERENCE_REPORTS_DIRECTORY / "robust-cnn", output_directory / "my-paper")
    assert {"robust-cnn", "robust-cnn (my-paper)", "small-cnn"} <= set(Results(output_directory).predictions.model)
    outcome = run_study("comparison", {"reports": str(output_directory)}, output_directory)
    expected_findings = (REFERENCE_REPORTS_DIRECTORY / "comparison/findings.csv").read_text()
    assert (outcome.report / "findings.csv").read_text() == expected_findings
