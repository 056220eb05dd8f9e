"""A recipe id depends on the study's version and training parameters, and on nothing in the environment."""

import re
import shutil
import sys
from dataclasses import replace

import keras
import pytest
from tiny import build_classifier

from pneumo_keras import new
from pneumo_keras.commands.notebooks import copy_notebooks
from pneumo_keras.messages import InputError
from pneumo_keras.paths import PROJECT_DIRECTORY
from pneumo_keras.reporting.records import MissingRecordsError
from pneumo_keras.studies import Report, find_study
from pneumo_keras.studies import study as study_module
from pneumo_keras.studies.plan import find_mergeable_records
from pneumo_keras.studies.recipe_ids import compute_recipe_ids
from pneumo_keras.studies.report_display import format_banner
from pneumo_keras.training import Hardware

MAIN_KEY = "small-cnn, official"


def compute_ids(study, change_job=lambda job: job, **parameters):
    parameters = study.defaults | {"data": "recorded"} | parameters
    jobs = [change_job(job) for job in study.build_jobs(**parameters)]
    return compute_recipe_ids(study, parameters, jobs[0].dataset, jobs)


@pytest.fixture
def edit_copy(tmp_path, monkeypatch):
    """Copy the studies, and return a function that edits a copied file and reloads the small-cnn study."""
    copy_notebooks(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PNEUMO_STUDIES", str(tmp_path))

    def replace_text(pattern, replacement, relative_path="notebooks/02_small_cnn.py"):
        text, count = re.subn(pattern, replacement, (tmp_path / relative_path).read_text())
        assert count
        (tmp_path / relative_path).write_text(text)
        return find_study("small-cnn")

    return replace_text


@pytest.mark.parametrize(
    ("parameters", "query"),
    [
        ({}, ""),
        ({"seeds": [4, 5], "pairs": 5, "compare_grouped": False}, ""),
        ({"epochs": 30, "image_size": 224}, ""),
        ({"epochs": 3, "pairs": 2}, "?epochs=3"),
        ({"learning_rate": 1e-4, "image_size": 64}, "?image_size=64&learning_rate=0.0001"),
    ],
)
def test_id_includes_only_parameters_that_affect_training(parameters, query):
    recipe_ids = compute_ids(find_study("small-cnn"), **parameters)
    assert recipe_ids.ids[MAIN_KEY] == f"small-cnn/small-cnn@2{query}"
    assert recipe_ids.is_edited == bool(query)


@pytest.mark.parametrize(("momentum", "is_edited"), [(0.9, False), (0.5, True)])
def test_parameter_on_the_grid_is_not_an_edit(momentum, is_edited):
    recipe_ids = compute_ids(find_study("densenet"), momentum=momentum, depths=[121], compare_settings=False)
    assert recipe_ids.ids["densenet121, random"] == f"densenet/densenet121@2?momentum={momentum}"
    assert recipe_ids.is_edited == is_edited


@pytest.mark.parametrize(
    ("change_job", "is_edited"),
    [
        (lambda job: replace(job, hardware=Hardware()), False),
        (lambda job: replace(job, build_model=build_classifier), True),
        (lambda job: replace(job, recipe=replace(job.recipe, threshold=0.4)), True),
        (lambda job: replace(job, split=replace(job.split, train=job.split.train[1:])), True),
    ],
)
def test_job_that_differs_from_the_source_is_edited(change_job, is_edited):
    assert compute_ids(find_study("small-cnn"), change_job).is_edited == is_edited


def test_different_recipes_with_one_name_are_rejected():
    with pytest.raises(InputError, match="Two jobs named net"):
        compute_ids(find_study("small-cnn"), lambda job: replace(job, name="net"))


@pytest.mark.parametrize("name", ["small-cnn", "robust-cnn"])
def test_make_jobs_uses_redefined_build_model(name):
    definitions = find_study(name).load_definitions()
    definitions["build_model"] = build_classifier
    assert definitions["make_jobs"](definitions["dataset"])[0].build_model is build_classifier
    assert "report.train(make_jobs(dataset)" in find_study(name).source.read_text()


def test_library_versions_do_not_change_an_id(monkeypatch):
    expected = compute_ids(find_study("small-cnn"))
    get_config = keras.layers.Dropout.get_config
    monkeypatch.setattr(keras, "__version__", "9.9")
    monkeypatch.setattr(keras.layers.Dropout, "get_config", lambda layer: get_config(layer) | {"new_option": 1})
    assert compute_ids(find_study("small-cnn")) == expected


@pytest.mark.parametrize(
    ("pattern", "replacement", "query"),
    [
        (r"\bfilters\b", "filter_count", ""),
        (r"\bbuild_model\b", "create_model", ""),
        (r"layers.MaxPooling2D\(2\)\(x\)", 'layers.MaxPooling2D(name=f"pool{filters}")(x)', ""),
        ("pairs: int = 1", "pairs: int = 3\nunused: int = 0", ""),
        ("batch_size: int = 32", "batch_size: int = 8", "?batch_size=8"),
        (r"Dropout\(0.5\)", "Dropout(0.4)", "?code="),
    ],
)
def test_source_edit_changes_the_id_only_if_it_changes_the_job(edit_copy, pattern, replacement, query):
    recipe_ids = compute_ids(edit_copy(pattern, replacement))
    assert re.sub("(?<=code=).*", "", recipe_ids.ids[MAIN_KEY]) == f"small-cnn/small-cnn@2{query}"
    assert recipe_ids.is_edited == bool(query)


def test_edited_packaged_source_raises_until_the_checksum_is_updated(edit_copy, tmp_path, monkeypatch):
    monkeypatch.setattr(study_module, "PROJECT_DIRECTORY", tmp_path)
    study = edit_copy(r"\bfilters\b", "filter_count")
    jobs = study.build_jobs(data="recorded")
    with pytest.raises(MissingRecordsError, match=rf"02_small_cnn\.py were edited.*{study.definition_checksum}"):
        Report("small-cnn", jobs[0].dataset).train(jobs)

    edit_copy('(?<=definition_checksum = ")\\w+', study.definition_checksum, "papers/small-cnn/claims.toml")
    assert len(Report("small-cnn", jobs[0].dataset).train(jobs).models)


def test_records_of_previous_version_are_labeled_and_not_merged(edit_copy, tmp_path):
    study = edit_copy(r"recipe_version = \d+", "recipe_version = 99", "papers/small-cnn/claims.toml")
    jobs = study.build_jobs(data="recorded")
    report = Report("small-cnn", jobs[0].dataset)
    assert len(report.train(jobs).models)
    assert re.search(r"Recorded with recipe version \d; the notebook shows version 99", format_banner(report._state))

    shutil.copytree(PROJECT_DIRECTORY / "reports/small-cnn", tmp_path / "out/small-cnn")
    assert not find_mergeable_records(tmp_path / "out", study, compute_ids(study).fingerprints).tables
    assert find_mergeable_records(tmp_path / "out", study, report.records.provenance["work"]).tables


def test_imported_module_edit_changes_fingerprints_of_unpinned_study(edit_copy, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    script = new("mine").source
    edit_copy(r"Rescaling\(1 / 255\)", "Rescaling(__import__('scaling').SCALE)", script)

    def compute_fingerprints(scale):
        (tmp_path / "scaling.py").write_text(f"SCALE = {scale}")
        monkeypatch.delitem(sys.modules, "scaling", raising=False)
        return compute_ids(find_study("mine"), data="demo").fingerprints

    first, repeated, edited = map(compute_fingerprints, (0.1, 0.1, 0.25))
    assert first == repeated
    assert first.keys() == edited.keys()
    assert first != edited
    assert not edited["edited"]
