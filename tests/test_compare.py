"""`pneumo compare` scores external predictions, for the test images that `pneumo splits` lists."""

import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from pneumo_keras import compare, splits
from pneumo_keras.cli import main
from pneumo_keras.messages import InputError
from pneumo_keras.paths import REFERENCE_REPORTS_DIRECTORY
from pneumo_keras.reporting.tables import read_csv

REFERENCE = read_csv(REFERENCE_REPORTS_DIRECTORY / "efficientnet/predictions.csv")
OFFICIAL_TEST = REFERENCE.query("subset == 'test' and split == 'official'")
EXTERNAL = OFFICIAL_TEST.query("seed == 0")[["image", "probability"]].reset_index(drop=True)


def get_differences_by_model(entry):
    return {difference["model"]: difference for difference in entry["against"]}


def replace_third_probability(value):
    return EXTERNAL.assign(probability=EXTERNAL.probability.mask(EXTERNAL.index == 2, value))


def test_splits_match_reference_runs_and_do_not_overwrite_an_edited_file(tmp_path):
    path = tmp_path / "splits.csv"
    columns = ["split", "seed", "subset", "image"]
    listed = splits("recorded", path, [0, 2]).query("subset != 'train'")
    expected = REFERENCE.query("subset in ('validation', 'test') and seed in (0, 2)")
    assert sorted(listed[columns].to_numpy().tolist()) == sorted(expected[columns].to_numpy().tolist())

    arguments = ["splits", "--data", "recorded", "--out", str(path)]
    assert main(arguments) == 0
    assert len(read_csv(path)) == 3 * 5856
    edited_text = path.read_text().replace(",0\n", ",1\n", 1)
    path.write_text(edited_text)
    assert main(arguments) == 2
    assert path.read_text() == edited_text


@pytest.mark.slow
def test_single_run_in_a_locale_specific_csv_is_compared_with_every_seed(tmp_path):
    renamed = EXTERNAL.assign(image="C:\\scans\\" + EXTERNAL.image.str.upper().str.replace(".JPEG", ".png"))
    renamed.sample(frac=1, random_state=0).to_csv(tmp_path / "<b>mine.csv", sep=";", decimal=",", encoding="utf-8-sig")
    script = "import sys; from pneumo_keras.cli import main; main(sys.argv[1:]); assert 'keras' not in sys.modules"
    command = [sys.executable, "-c", script, "compare", "<b>mine.csv", "--json", "--out", "out"]
    [entry] = json.loads(subprocess.run(command, cwd=tmp_path, capture_output=True, check=True).stdout)

    accuracy_by_seed = (OFFICIAL_TEST.label == OFFICIAL_TEST.prediction).groupby(OFFICIAL_TEST.seed).mean()
    expected = {"model": "<b>mine", "split": "official", "images": 624, "accuracy": accuracy_by_seed[0]}
    assert {key: entry[key] for key in expected} == expected
    differences = get_differences_by_model(entry)
    assert differences["efficientnet-b4"]["difference"] == pytest.approx(accuracy_by_seed[0] - accuracy_by_seed.mean())
    assert differences["efficientnet-b4"]["seeds"] == accuracy_by_seed.index.tolist()
    assert differences["robust-cnn"]["high"] < 0
    page = (tmp_path / "out/report.html").read_text()
    assert "&lt;b&gt;mine</td>" in page
    assert "<b>" not in page
    assert "always pneumonia" in page


@pytest.mark.slow
def test_file_with_several_runs_is_paired_by_seed(tmp_path):
    REFERENCE.query("split == 'grouped' and seed < 2").to_csv(tmp_path / "runs.csv", index=False)
    [entry] = compare(tmp_path / "runs.csv").summary
    difference = get_differences_by_model(entry)["efficientnet-b4"]
    assert entry["model"] == "efficientnet-b4 (yours)"
    assert difference["difference"] == 0
    assert difference["seeds"] == [0, 1]


@pytest.mark.slow
def test_prediction_column_overrides_thresholded_probability(tmp_path):
    EXTERNAL.assign(prediction=1).to_csv(tmp_path / "positive.csv")
    assert compare(tmp_path / "positive.csv").summary[0]["accuracy"] == 390 / 624


@pytest.mark.slow
def test_single_run_difference_is_never_significant(tmp_path):
    EXTERNAL.assign(prediction=0).to_csv(tmp_path / "normal.csv")  # 37.5% accuracy, far below every reference model
    comparison = compare(tmp_path / "normal.csv", out=tmp_path / "out")
    [entry] = comparison.summary
    low, high = entry["intervals"]["accuracy"]
    assert low < 0.375 < high
    assert entry["interval_method"] == "patient bootstrap"
    assert entry["against"]
    for difference in entry["against"]:
        assert difference["interval_method"] == "patient bootstrap"
        assert not difference["significant"]
        assert difference["low"] < difference["difference"] < difference["high"] < 0
    for text in (str(comparison), (tmp_path / "out/report.html").read_text()):
        assert "single run, significance not tested" in text
        assert "significantly" not in text


@pytest.mark.slow
def test_significance_is_tested_with_several_seeds(tmp_path):
    pd.concat(EXTERNAL.assign(prediction=0, seed=seed) for seed in range(3)).to_csv(tmp_path / "normal.csv")
    comparison = compare(tmp_path / "normal.csv")
    difference = get_differences_by_model(comparison.summary[0])["robust-cnn"]
    assert difference["interval_method"] == "seeds and patients"
    assert difference["significant"]
    assert "seeds and patients: significantly worse" in str(comparison)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("table", "message"),
    [
        (EXTERNAL[1:], f"1 missing:\n  {EXTERNAL.image[0]}"),
        (EXTERNAL.replace(EXTERNAL.image[3], "other.png"), "1 not in the test set:\n  other.png"),
        (EXTERNAL.loc[[*EXTERNAL.index, 5]], f"1 repeated:\n  {EXTERNAL.image[5]}"),
        (replace_third_probability(97), "row 4 .*'97.0' is not a probability"),
        (replace_third_probability(np.nan), "row 4 .*'' is not a probability"),
        (EXTERNAL.assign(label=1), f"labels of these images.*\n  {EXTERNAL.image[0]}"),
        (EXTERNAL.assign(split="hard"), "Unknown split 'hard'"),
        (EXTERNAL.rename(columns={"probability": "score"}), "'image' and 'probability'"),
    ],
)
def test_invalid_file_is_rejected_before_any_output(tmp_path, table, message):
    table.to_csv(tmp_path / "invalid.csv", index=False)
    with pytest.raises(InputError, match=message):
        compare(tmp_path / "invalid.csv", out=tmp_path / "out")
    assert not (tmp_path / "out").exists()
