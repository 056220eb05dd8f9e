"""The examples of extending.md, experiments.md and api.md, run as written from a wheel outside the checkout."""

import json
import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from manual_pages import extract_code_blocks, read_sections
from PIL import Image

from pneumo_keras.bundles.bundle import Bundle
from pneumo_keras.data import load_dataset

pytestmark = pytest.mark.slow


@pytest.fixture
def run_code(wheel, tmp_path):
    """Return a function that runs Python or shell code in `tmp_path`, and returns its output."""
    search_path = os.pathsep.join([str(wheel / "bin"), os.environ["PATH"]])

    def run(language, code):
        command = [sys.executable, "-c", code] if language == "python" else ["sh", "-ec", code]
        environment = os.environ | {"PYTHONPATH": str(wheel), "PATH": search_path}
        result = subprocess.run(command, capture_output=True, check=False, cwd=tmp_path, env=environment, text=True)
        output = result.stdout + result.stderr
        assert result.returncode == 0, output
        return output

    return run


@pytest.fixture
def run_section(run_code):
    """Return a function that runs each code block under a heading of docs/extending.md."""
    sections = read_sections("extending.md")
    return lambda heading: "".join(run_code(*block) for block in extract_code_blocks(sections[heading]))


def test_api_examples_run_and_listed_names_are_documented(run_code, tmp_path):
    statements = []
    for module_name, section in read_sections("api.md").items():
        statements += [code for _, code in extract_code_blocks(section)]
        first_column = " ".join(re.findall(r"(?m)^\| (`.*?) \|", section))
        for name in re.findall(r"`(\w+)`", first_column):
            statements.append(f"from {module_name} import {name} as member; assert member.__doc__, {name!r}")
    output = run_code("python", "\n".join(statements))
    assert "90.38%" in output
    assert Image.open(tmp_path / "curves.png").format == "PNG"


def test_external_model_example_is_compared_with_reference_models(run_section, tmp_path):
    random = np.random.RandomState(0)
    for image in load_dataset("recorded").manifest.itertuples():
        directory = tmp_path / "chest_xray" / image.folder / str(image.label)
        directory.mkdir(parents=True, exist_ok=True)
        pixels = random.randint(0, 100, (8, 8), "uint8") + np.uint8(100 * image.label)  # separable by brightness
        Image.fromarray(pixels).save(directory / image.image)
    assert "against robust-cnn: +" in run_section("A model from any framework")
    [entry] = json.loads((tmp_path / "compared/comparison.json").read_text())["entries"]
    assert (entry["model"], entry["images"], entry["accuracy"]) == ("logistic", 624, 1)
    assert len(pd.read_csv(tmp_path / "splits.csv")) == 9 * 5856


def test_new_paper_example_appears_on_the_scoreboard(run_section, tmp_path):
    run_section("A new paper")
    assert "| my-paper |" in (tmp_path / "lessons/reports/local/README.md").read_text()


def test_ablation_example_writes_a_latex_table(run_code, tmp_path):
    sections = read_sections("experiments.md")
    (_, parameters), commands = extract_code_blocks(sections["An ablation, from YAML to LaTeX"])
    (tmp_path / "ablation.yaml").write_text(parameters)
    run_code(*commands)

    lines = (tmp_path / "ablation.tex").read_text().splitlines()
    header, *rows = [line.split(" & ") for line in lines if " & " in line]
    assert header[6:9] == ["tone", "texture", r"validation\_accuracy"]
    assert [row[6:8] for row in rows] == [["0.3", "1"], ["0", "1"], ["0.3", "0"]]
    assert len({row[0] for row in rows}) == 3
    [page_path] = tmp_path.glob("ablation/experiments/*/report.html")
    assert 'alt="Validation AUC against each parameter"' in page_path.read_text()
    assert "| 0.3 | 0 |" in run_code(*extract_code_blocks(sections["From Python"])[0])


def test_cross_validation_example_predicts_each_image_once(run_code, tmp_path, demo):
    [command] = extract_code_blocks(read_sections("experiments.md")["Cross-validation"])
    output = run_code(*command)

    [predictions_path] = tmp_path.glob("folds/experiments/*/predictions.csv")
    predictions = pd.read_csv(predictions_path).query("subset == 'test'")
    assert sorted(predictions.image) == sorted(demo.manifest.image)
    assert predictions.split.nunique() == 5
    assert re.search(rf"pooled +332 +{(predictions.prediction == predictions.label).mean():.4f}", output)


def test_backbone_example_caches_one_feature_file_per_view(run_section, cold_cache):
    run_section("Any backbone, with the feature cache")
    assert len(list(cold_cache.glob("features/*.npy"))) == 2


def test_published_dataset_example_excludes_other_findings(run_section, tmp_path, demo):
    table = pd.DataFrame(
        {
            "Image Index": [f"{index}.jpeg" for index in range(60)],
            "Finding Labels": ["No Finding", "Effusion|Pneumonia", "Mass"] * 20,
            "Patient ID": range(60),
        }
    )
    table.to_csv(tmp_path / "Data_Entry_2017.csv", index=False)
    (tmp_path / "nih_images").mkdir()
    for name, path in zip(table["Image Index"], demo.paths[::5], strict=False):
        shutil.copy(path, tmp_path / "nih_images" / name)
    output = run_section("A published dataset")
    assert "20 normal and 20 pneumonia" in output
    assert re.search(r"(left out|excluded): 20", output)


def test_hospital_example_evaluates_adapts_and_predicts(run_section, tmp_path, demo):
    sample = demo.subset(np.arange(0, len(demo), 6))
    (tmp_path / "scans").mkdir()
    for path in sample.paths:
        shutil.copy(path, tmp_path / "scans")
    label_table = sample.manifest[["image", "label", "patient", "folder"]].rename(columns={"folder": "split"})
    label_table.to_excel(tmp_path / "clinic.xlsx", index=False)
    test_count = (label_table.split == "test").sum()

    assert "held-out images" in run_section("Your hospital's images")

    evaluation = json.loads((tmp_path / "evaluation/metrics.json").read_text())
    assert (evaluation["images"], evaluation["threshold"], evaluation["prevalence"]) == (test_count, 0.4, 0.05)
    adapted = Bundle(tmp_path / "clinic-model")
    shipped_predictions = pd.read_csv(tmp_path / "evaluation/predictions.csv")
    is_correct = (shipped_predictions.probability >= Bundle().threshold) == shipped_predictions.label
    accuracy = adapted.metadata["adaptation"]["accuracy"]
    assert accuracy["before"] == pytest.approx(is_correct.mean())
    assert accuracy["difference"] == pytest.approx(adapted.metadata["scores"]["test"]["accuracy"] - accuracy["before"])
    # Synthetic images are out of distribution for the shipped model, but not for the adapted one.
    assert shipped_predictions.out_of_scope.all()
    assert pd.read_csv(tmp_path / "predictions.csv").prediction.notna().mean() > 0.5
    assert len(adapted.training_hashes) == len(Bundle().training_hashes) + len(label_table) - test_count
