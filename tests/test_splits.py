"""The official, random and grouped splits, and cross-validation folds."""

from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from pneumo_keras.data import SPLITS, Dataset, load_dataset, make_folds, make_split
from pneumo_keras.data.patients import compute_patient_groups
from pneumo_keras.messages import InputError


def create_random_dataset(seed):
    random_state = np.random.RandomState(seed)
    patients = random_state.randint(0, 400, random_state.randint(500, 900))
    checksums = random_state.randint(0, 20 * len(patients), len(patients))  # a few patients share a file
    manifest = pd.DataFrame({"patient": patients, "sha256": checksums, "label": (patients % 4 > 0).astype(int)})
    manifest["folder"] = np.select([patients < 60, patients < 70], ["test", "val"], "train")
    manifest["group"] = compute_patient_groups(manifest.patient, manifest.sha256)
    return Dataset(Path(), manifest)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("name", SPLITS)
def test_split_is_a_deterministic_stratified_partition(name, seed):
    dataset = create_random_dataset(seed)
    manifest = dataset.manifest
    split = make_split(dataset, name, seed)

    expected_rows = manifest.index
    if name == "official":
        in_test = manifest.folder == "test"
        expected_rows = manifest.index[in_test | ~manifest.group.isin(manifest.group[in_test])]
        assert split.test.tolist() == manifest.index[in_test].tolist()
    else:
        assert len(split.test) == pytest.approx(len(dataset) / 10, abs=0.5 if name == "random" else 10)
    assert sorted(np.concatenate(list(split.subsets.values()))) == expected_rows.tolist()
    assert split.validation.tolist() == make_split(dataset, name, seed).validation.tolist()
    assert split.validation.tolist() != make_split(dataset, name, seed + 1).validation.tolist()
    assert manifest.label[split.validation].mean() == pytest.approx(manifest.label.mean(), abs=0.1)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("name", ["official", "grouped"])
def test_subsets_share_no_patient_or_file(name, seed):
    dataset = create_random_dataset(seed)
    split = make_split(dataset, name, seed)
    for column in ("patient", "sha256"):
        values = dataset.manifest[column]
        for first_rows, second_rows in combinations(split.subsets.values(), 2):
            assert set(values[first_rows]).isdisjoint(values[second_rows])


def test_random_validation_samples_only_the_predefined_training_set(demo):
    split = make_split(demo, "official", random_validation=0.2)
    assert len(split.train) == 154
    assert len(split.validation) == 38
    assert set(demo.manifest.folder[[*split.train, *split.validation]]) == {"train"}


@pytest.mark.parametrize(
    ("name", "message"), [("official", "test directory"), ("grouped", "Too few"), ("x", "Unknown split")]
)
def test_impossible_split_raises_input_error(write_images, name, message):
    dataset = load_dataset(write_images("NORMAL/a.png", "PNEUMONIA/b.png"))
    with pytest.raises(InputError, match=message):
        make_split(dataset, name)


def test_main_split_is_grouped_without_a_predefined_test_set(demo, write_images):
    assert demo.main_split == "official"
    assert load_dataset(write_images("NORMAL/a.png", "PNEUMONIA/b.png")).main_split == "grouped"


@pytest.mark.parametrize("seed", range(4))
def test_folds_test_each_image_once_and_share_no_patient_or_file(seed):
    dataset = create_random_dataset(seed)
    manifest = dataset.manifest
    folds = make_folds(dataset, 5, seed)

    assert [fold.name for fold in folds] == ["fold-1", "fold-2", "fold-3", "fold-4", "fold-5"]
    assert sorted(np.concatenate([fold.test for fold in folds])) == manifest.index.tolist()
    assert folds[0].test.tolist() == make_folds(dataset, 5, seed)[0].test.tolist()
    assert folds[0].test.tolist() != make_folds(dataset, 5, seed + 1)[0].test.tolist()
    for fold in folds:
        assert sorted(np.concatenate(list(fold.subsets.values()))) == manifest.index.tolist()
        assert manifest.label[fold.test].mean() == pytest.approx(manifest.label.mean(), abs=0.03)
        for first_rows, second_rows in combinations(fold.subsets.values(), 2):
            assert set(manifest.patient[first_rows]).isdisjoint(manifest.patient[second_rows])
            assert set(manifest.sha256[first_rows]).isdisjoint(manifest.sha256[second_rows])


@pytest.fixture
def load_fold_table(write_images):
    """Return a function that loads 12 patients with two images each, given a fold for each of the 24 images."""
    table = pd.DataFrame({"file": [f"{index}.png" for index in range(24)], "patient": np.arange(24) // 2})
    table["label"] = table.patient % 2
    path = write_images(*table.file) / "labels.csv"

    def load(folds, column_name="fold", **columns):
        table.assign(**{column_name: folds}).to_csv(path, index=False)
        return load_dataset(path, columns)

    return load


@pytest.mark.parametrize(
    ("values", "column_name", "columns", "expected_names"),
    [
        ([0, 1, 2], "fold", {}, ["fold-0", "fold-1", "fold-2"]),
        (["fold2", "fold9", "fold10"], "CV fold", {}, ["fold-1", "fold-2", "fold-3"]),
        (["Ann", "Bo", "Cy"], "site", {"fold": "site"}, ["fold-1", "fold-2", "fold-3"]),
    ],
)
def test_fold_column_defines_the_test_sets(load_fold_table, values, column_name, columns, expected_names):
    dataset = load_fold_table(np.repeat(values, 8), column_name, **columns)
    folds = make_folds(dataset, 3)
    assert [fold.name for fold in folds] == expected_names
    for index, fold in enumerate(folds):
        assert set(dataset.manifest.image[fold.test]) == {f"{8 * index + offset}.png" for offset in range(8)}


@pytest.mark.parametrize(
    ("folds", "fold_count", "message"),
    [
        ([1] * 11 + [2] * 13, 2, r"(?s)one patient or file in two folds.*10\.png: fold 1.*11\.png: fold 2"),
        ([1] * 12 + [2] * 11 + [""], 2, r"(?s)no fold.*23\.png"),
        ([1] * 12 + [2] * 12, 5, "has 2 folds, not 5"),
        ([1] * 2 + [2] * 22, 2, "fold-1 split: its test set would lack a class"),
        ([1] * 24, 1, "folds must be at least 2"),
    ],
)
def test_invalid_fold_column_raises(load_fold_table, folds, fold_count, message):
    with pytest.raises(InputError, match=message):
        make_folds(load_fold_table(folds), fold_count)


def test_ignored_fold_column_changes_no_fingerprint(load_fold_table):
    dataset = load_fold_table([1, 2] * 12, fold="none")
    assert dataset.fingerprint == load_fold_table([1, 2] * 12).fingerprint
    assert len(make_folds(dataset, 3)) == 3
    with pytest.raises(InputError, match="7 folds: one class has only 6"):
        make_folds(dataset, 7)
