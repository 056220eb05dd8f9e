"""The committed reports are complete, shareable and consistent with their own records."""

import json
import re
import shutil
import subprocess

import pandas as pd
import pytest
from manual_pages import extract_code_blocks, read_sections
from refresh_readme import README_PATH, insert_results

from pneumo_keras.bundles.bundle import Bundle
from pneumo_keras.cli import build_parser
from pneumo_keras.data import SPLITS, load_dataset
from pneumo_keras.evaluation.predictions import PREDICTION_COLUMNS, RUN_COLUMNS
from pneumo_keras.evaluation.verdicts import Grid, compute_findings
from pneumo_keras.paths import PROJECT_DIRECTORY, REFERENCE_REPORTS_DIRECTORY
from pneumo_keras.reporting.claim_tables import format_verdict_tables
from pneumo_keras.reporting.records import Records
from pneumo_keras.reporting.tables import read_csv
from pneumo_keras.studies import list_studies
from pneumo_keras.studies.parameters import assign_parameters, parse_numbers
from pneumo_keras.studies.scoreboard import write_scoreboard

PAPER_NAMES = ["texture-mlp", "small-cnn", "densenet", "efficientnet"]
EXTERNAL_RESOURCE_PATTERN = r"<script|<link|src=\"(?!data:)"
LOCAL_PATH_PATTERN = r"/(home|root|tmp|work|Users)/|\.\./\.\./|site-packages"

parametrize_studies = pytest.mark.parametrize("study", list_studies().values(), ids=list_studies())


def read_reference_table(study_name, table_name):
    return read_csv(REFERENCE_REPORTS_DIRECTORY / study_name / f"{table_name}.csv")


@parametrize_studies
def test_findings_match_committed_predictions(study):
    records = Records.read(REFERENCE_REPORTS_DIRECTORY / study.name)
    expected = records.findings
    assert list(records.predictions) == PREDICTION_COLUMNS
    rows = records.predictions.merge(records.models[[*RUN_COLUMNS, "threshold"]], validate="m:1")
    assert len(rows) == len(records.predictions)
    assert (rows.prediction == (rows.probability >= rows.threshold)).all()

    # Claims with a metric are recomputed from the predictions. The others reuse their value and are only judged again.
    measured = {claim.name: value for claim, value in zip(study.claims, expected.ours, strict=True) if not claim.metric}
    measured |= expected[expected.verdict == "not tested"].set_index("claim").reason.to_dict()
    predictions = pd.concat([records.predictions, records.tables.get("released_predictions")])
    findings = compute_findings(study.claims, predictions, measured, grid=Grid(study.grid, records.models))
    pd.testing.assert_frame_equal(
        findings.drop(columns="reason"), expected.drop(columns="reason"), check_dtype=False, rtol=1e-8
    )
    for committed_reason, reason in zip(expected.reason.fillna(""), findings.reason, strict=True):
        assert committed_reason.startswith(reason)  # the notebook may append a remark
        assert "did not measure" not in committed_reason
    assert (records.directory / "README.md").read_text().count(format_verdict_tables(study.claims, expected)) == 1


@pytest.mark.parametrize("study_name", PAPER_NAMES)
def test_each_paper_has_one_headline_claim(study_name):
    headlines = [claim for claim in list_studies()[study_name].claims if claim.headline and claim.kind != "goal"]
    assert [claim.metric for claim in headlines] == ["accuracy"]


@parametrize_studies
def test_report_is_a_full_run_without_local_paths(study):
    directory = REFERENCE_REPORTS_DIRECTORY / study.name
    assert json.loads((directory / "provenance.json").read_text())["kind"] == "full"
    for path in set(directory.glob("*.*")) - set(directory.glob("*.png")):
        text_without_figures = re.sub(r"[A-Za-z0-9+/=]{200,}", "", path.read_text())
        assert not re.search(LOCAL_PATH_PATTERN, text_without_figures), path.name


@parametrize_studies
def test_report_page_is_self_contained_and_has_valid_links(study):
    directory = REFERENCE_REPORTS_DIRECTORY / study.name
    page = (directory / "report.html").read_text()
    assert not re.search(EXTERNAL_RESOURCE_PATTERN, page)
    assert page.count("<img") == len(list(directory.glob("figures/*.png")))
    assert "Three images of each class" not in page
    assert page.count("<figcaption") == page.count("<img")
    assert not re.search(
        r">(nan|NaN|None)<|Estimate\(|np\.float", re.sub(r'(?s)<details class="code">.*?</details>', "", page)
    )
    assert "user-supplied" not in page  # every dataset has a name
    assert all((directory / link).exists() for link in re.findall(r'href="(?!https:|#)([^"]*)"', page))
    assert all(f'href="../{name}/report.html"' in page for name in list_studies())
    assert all(f'id="{anchor}"' in page for anchor in re.findall(r'href="#([^"]*)"', page))


def test_small_cnn_has_complete_runs_on_the_official_split():
    predictions = read_reference_table("small-cnn", "predictions").query("subset == 'test' and split == 'official'")
    runs = predictions.groupby(["model", "seed"]).agg(image_count=("image", "nunique"), positive_count=("label", "sum"))
    assert runs.loc["small-cnn"].index.tolist() == list(range(8))
    assert runs.loc["small-cnn-unweighted"].index.tolist() == list(range(5))
    assert (runs.image_count == 624).all()
    assert (runs.positive_count == 390).all()
    for _, history in read_reference_table("small-cnn", "history").groupby(RUN_COLUMNS):
        best_epoch = history.val_loss.argmin() + 1
        assert len(history) == min(30, best_epoch + 10)  # early stopping with patience=10


def test_texture_table_1_findings_match_committed_features():
    features = read_reference_table("texture-mlp", "features").query("in_paper")
    features = features.rename(columns=lambda name: name.removeprefix("image_"))
    findings = read_reference_table("texture-mlp", "findings").query("claim.str.startswith('Table 1')")
    statistics = [claim.removeprefix("Table 1: ").split(", ") for claim in findings.claim]
    expected = [features[feature].agg(aggregation) for feature, aggregation in statistics]
    assert findings.ours.tolist() == pytest.approx(expected, rel=1e-10)
    assert findings.verdict.tolist() == ["reproduced"] * 14


def test_transfer_studies_have_complete_runs_on_shared_test_images():
    epochs_by_model = {"densenet121": 50, "densenet201": 50, "efficientnet-b4": 30}
    models = read_reference_table("comparison", "models").query("model in @epochs_by_model")
    seed_lists = models.groupby(["model", "split"]).seed.agg(sorted)
    assert len(seed_lists) == 9
    for seeds in seed_lists:
        assert len(seeds) >= 3
        assert seeds == list(range(len(seeds)))
    assert (models.epochs == models.model.map(epochs_by_model)).all()
    assert models.weights.str.fullmatch(r"timm/.*@\w{40}").all()
    test_images = read_reference_table("comparison", "predictions").groupby(RUN_COLUMNS).image.agg(frozenset)
    assert (test_images.groupby(["split", "seed"]).nunique() == 1).all()


@pytest.mark.parametrize(("study_name", "resize"), [("densenet", "antialiased"), ("efficientnet", "nearest")])
def test_runs_use_the_originals_and_the_recipes_resize_method(study_name, resize):
    records = Records.read(REFERENCE_REPORTS_DIRECTORY / study_name)
    assert records.provenance["data"]["data"]["fingerprint"] == load_dataset("recorded").fingerprint
    assert set(records.models.resize) == {resize}


def test_densenet_has_five_seeds_of_each_setting():
    models = read_reference_table("densenet", "models")
    grid_runs = models.query("split == 'random' and not model.str.contains('learning rate')")
    seed_counts = grid_runs.groupby(["role", "model"]).seed.nunique()
    assert seed_counts["main"].tolist() == [10] * 2
    assert seed_counts["variation"].tolist() == [5] * 10


def parse_documented_commands():
    """Return the parsed arguments of each command in the first code block of the manual's "The committed reports"."""
    _, commands = extract_code_blocks(read_sections("commands.md")["The committed reports"])[0]
    script = 'pneumo() { echo "$@"; }\n' + commands
    expanded_lines = subprocess.check_output(["sh", "-euc", script], text=True).splitlines()
    return [build_parser().parse_args(line.split()) for line in expanded_lines]


@pytest.mark.slow
@pytest.mark.parametrize("study_name", ["densenet", "efficientnet"])
def test_documented_commands_schedule_exactly_the_committed_runs(study_name):
    study = list_studies()[study_name]
    scheduled_runs = set()
    for arguments in parse_documented_commands():
        if study_name in arguments.studies:
            parameters = assign_parameters([study], dict(arguments.parameters))[study_name]
            jobs = study.build_jobs(data="recorded", seeds=parse_numbers(seeds=arguments.seeds), **parameters)
            scheduled_runs |= {tuple(job.identity.values()) for job in jobs}
    committed_runs = read_reference_table(study_name, "models")[RUN_COLUMNS]
    assert scheduled_runs == set(committed_runs.itertuples(index=False))


def test_every_model_has_a_run_on_every_split():
    models = read_reference_table("comparison", "models").query("role == 'main'")
    assert set(models.groupby("model").split.agg(frozenset)) == {frozenset(SPLITS)}


def test_robust_cnn_has_complete_runs_on_every_split():
    seeds_by_split = read_reference_table("robust-cnn", "models").groupby("split").seed.agg(sorted).to_dict()
    assert seeds_by_split == {"official": [0, 1, 2, 3, 4], "grouped": [0, 1, 2], "random": [0]}
    assert (read_reference_table("robust-cnn", "history").groupby(RUN_COLUMNS).size() == 24).all()


def test_shipped_model_is_seed_0_of_the_best_validation_recipe():
    search = read_csv(PROJECT_DIRECTORY / "papers/robust-cnn/search.csv")
    parameter_names = list(search.loc[:, :"pretrained"])
    best_values = search.groupby(parameter_names).hard_auc.mean().idxmax()
    defaults = list_studies()["robust-cnn"].defaults
    metadata = Bundle().metadata
    first_run = read_reference_table("robust-cnn", "models").iloc[0]

    shipped_parameters = defaults | {"epochs": first_run.epochs, "image_size": metadata["preprocessing"]["size"]}
    assert list(best_values) == [shipped_parameters[name] for name in parameter_names]
    assert metadata["training"]["split"] == "official"
    assert metadata["training"]["seed"] == 0
    assert metadata["threshold"] == first_run.threshold
    tested_candidate_count = search.dropna(subset="test_auc").groupby(parameter_names).ngroups + 1
    assert tested_candidate_count <= 5


def test_index_links_to_every_report_and_separates_goals_from_published_claims():
    page = (REFERENCE_REPORTS_DIRECTORY / "index.html").read_text()
    assert all(f'href="{name}/report.html"' in page for name in list_studies())
    assert not re.search(EXTERNAL_RESOURCE_PATTERN, page)
    assert "user-supplied" not in page
    table_of_papers = page[page.index("<table") : page.index("</table>")]
    assert re.findall(r'href="([\w-]+)/report.html"', table_of_papers) == PAPER_NAMES
    assert not re.search(">(met|missed)<", table_of_papers)


@pytest.fixture
def reports_copy(tmp_path):
    ignored_files = shutil.ignore_patterns("local", "report.*")
    return shutil.copytree(REFERENCE_REPORTS_DIRECTORY, tmp_path / "reports", ignore=ignored_files)


@pytest.mark.slow
def test_scoreboard_and_readme_are_up_to_date(reports_copy):
    write_scoreboard(reports_copy)
    for name in ("README.md", "seeds.svg"):
        assert (reports_copy / name).read_text() == (REFERENCE_REPORTS_DIRECTORY / name).read_text()
    assert insert_results(README_PATH.read_text()) == README_PATH.read_text(), "run `make readme`"


@pytest.mark.slow
def test_scoreboard_substitutes_reference_runs_and_omits_stale_summary(reports_copy):
    shutil.rmtree(reports_copy / "efficientnet")  # replaced by its reference runs
    shutil.rmtree(reports_copy / "texture-mlp")  # makes the comparison study stale
    write_scoreboard(reports_copy)
    scoreboard = (reports_copy / "README.md").read_text()
    assert "| efficientnet-b4 |" in scoreboard
    assert "The runs of efficientnet are reference results" in scoreboard
    assert "comparison/" not in scoreboard
    assert "- `texture-mlp`\n- `efficientnet`\n- `comparison`" in scoreboard


def test_ood_rejection_table_uses_the_shipped_threshold():
    thresholds = read_csv(PROJECT_DIRECTORY / "papers/robust-cnn/scope.csv").scope_limit.tolist()
    expected = [Bundle().metadata["scope_limit"]] * len(thresholds)
    assert thresholds == pytest.approx(expected, rel=1e-10), "scope.csv is out of date: run its benchmark again"
