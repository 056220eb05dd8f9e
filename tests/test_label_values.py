"""The conversion of label cells, with `--positive` and `--negative`."""

import random

import pandas as pd
import pytest

from pneumo_keras.data import load_dataset
from pneumo_keras.data.label_values import parse_label_column
from pneumo_keras.messages import InputError


def get_label(cell, positive=("Pneumonia",), negative=("others",), other_cells=("Pneumonia", "No Finding")):
    labels, _ = parse_label_column(pd.DataFrame({"label": [cell, *other_cells]}), "label", positive, negative)
    return labels.get(0)


@pytest.mark.parametrize(
    "cell",
    [
        "Pneumonia/Viral/COVID-19",
        "Pneumonia, Effusion",
        "Effusion; pneumonia.",
        "Effusion\nPneumonia",
        "['infiltrates', ' pneumonia', 'unchanged', '']",
    ],
)
def test_list_or_hierarchy_with_positive_value_is_pneumonia(cell):
    assert get_label(cell) == 1


@pytest.mark.parametrize(
    "cell",
    [
        *[
            "",
            "?",
            "-",
            "-1",
            "-1.0",
            "[]",
            "['']",
            "N/A",
            "nan",
            "#REF!",
            "todo",
            "Unknown",
            "not read",
            "['exclude']",
        ],
        *["Bronchopneumonia", "['atypical pneumonia']", "Pneumonia and effusion", "Pnuemonia", "Viral"],
        *["Pneumonia?", "r/o pneumonia", "No Finding|Pneumonia", "no effusion/pneumonia", "Pneumonia, unlikely"],
    ],
)
def test_missing_or_qualified_diagnosis_is_normal_only_if_named(cell):
    assert get_label(cell) is None
    assert get_label(cell, negative=[], other_cells=["Pneumonia"]) is None
    assert get_label(cell, negative=["others", cell]) == 0


@pytest.mark.parametrize("cell", ["Pneumothorax", "Effusion|Mass", "['cardiomegaly', 'COPD signs']", "Tuberculosis"])
def test_other_diagnosis_is_normal_only_with_others(cell):
    assert get_label(cell) == 0
    assert get_label(cell, negative=[]) is None


@pytest.mark.parametrize(
    ("cell", "positive", "expected"),
    [
        ("Pneumonia/Viral/SARS", "Pneumonia/Viral", 1),
        ("Pneumonia/Fungal", "Pneumonia/Viral", None),
        ("covid19 ARDS", "COVID-19", None),
        ("No Lung Opacity / Not Normal", "Lung Opacity", None),
        ("1,2", "1", None),
        ("12", "1", 0),
        ("1", "2", 0),
        ("Pneumothorax", "P", 0),
    ],
)
def test_other_positive_values(cell, positive, expected):
    assert get_label(cell, [positive], other_cells=[positive, "Normal"]) == expected


def test_cell_that_contains_positive_value_is_never_normal():
    rng = random.Random(0)
    cells = []
    for _ in range(500):
        words = [*rng.sample(["Mass", "normal", "no", "left", "0", "Edema"], 2), rng.choice(["LRTI", "lrti"])]
        rng.shuffle(words)
        cells.append(rng.choice([*"|,;/+&-_:\\ \n", "", "', '", " with "]).join(words))
    labels, _ = parse_label_column(pd.DataFrame({"label": [*cells, "LRTI"]}), "label", ["LRTI"], ["others"])
    assert set(labels) == {1}


def test_others_are_logged_but_not_described(capsys):
    table = pd.DataFrame({"label": ["Pneumonia", "Normal", "Mass|Edema", "Mass", "?"]})
    _, description = parse_label_column(table, "label", ["Pneumonia"], ["others"])
    assert "as normal:\n  'mass' in 2 row(s)\n  'edema' in 1 row(s)\n" in capsys.readouterr().err
    assert description == "Counted as pneumonia: 'pneumonia'. As normal: 'normal' and other diagnoses. Rows left out: 1"


def test_normal_image_with_an_excluded_row_raises(write_images):
    table_path = write_images("a.png", "b.png") / "labels.csv"
    table_path.write_text("file,label\na.png,Normal\nb.png,Pneumonia\na.png,Pneumonia?\n")
    with pytest.raises(InputError, match=r"row 2: a\.png is also in row 4"):
        load_dataset(table_path, positive="Pneumonia")
