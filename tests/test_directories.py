"""Labels, splits and patients that are inferred from a directory layout."""

import errno
import itertools
import json
import os
import random

import pytest

from pneumo_keras import predict, train
from pneumo_keras.cli import main
from pneumo_keras.data import load_dataset, make_split
from pneumo_keras.data.audit import audit_dataset
from pneumo_keras.messages import InputError

SPLIT_NAMES = [("train", "test"), ("training_set", "test_set"), ("TrainData", "TestData"), ("1 Train", "Hold-out")]


@pytest.mark.parametrize("seed", range(24))
def test_labels_and_splits_are_inferred_at_any_depth(write_images, seed):
    rng = random.Random(seed)
    directory_by_split = dict(zip(["train", "test"], rng.choice(SPLIT_NAMES), strict=True))
    unrelated_name = rng.choice(["", "images", "latest"])
    template = "/".join(rng.sample(["{split}", "{label}", unrelated_name], 3))
    parent = rng.choice(["", "pneumonia", "test_data", "train_test_split", "export/normal"])
    expected = {}
    for split, label in itertools.product(directory_by_split, (0, 1)):
        directory = template.format(split=directory_by_split[split], label=("NORMAL", "Pneumonia")[label])
        subdirectory = rng.choice(["", "bacteria"]) if label else ""
        path = os.path.normpath(f"./{parent}/{directory}/{subdirectory}/{len(expected)}.png")
        expected[path] = (label, split)
    manifest = load_dataset(write_images(*expected)).manifest
    assert {row.path: (row.label, row.folder) for row in manifest.itertuples()} == expected


@pytest.mark.parametrize(
    ("directories", "ambiguous_directory"),
    [
        ("train/0 train/1 eval/0", "eval/0"),
        ("train/0 train/1 test/0 extra/1", "extra/1"),
        ("fold1/0 fold1/1 fold2/0", "fold1"),
        ("train/0 train/test/1 test/0", "train/test/1"),
        ("train/0 train/1 not_for_training/0", "not_for_training"),
        ("pneumonia/NORMAL pneumonia/PNEUMONIA pneumonia/to_sort", "to_sort"),
        ("NORMAL pneumonia/NORMAL pneumonia/later", "later"),
        ("0/0 0/1 1/0 1/1", "0/1"),
    ],
)
def test_ambiguous_directory_raises(write_images, directories, ambiguous_directory):
    root = write_images(*(f"{directory}/x.png" for directory in directories.split()))
    with pytest.raises(InputError, match=ambiguous_directory):
        load_dataset(root)


@pytest.mark.parametrize(
    ("directories", "message"), [("train/0 train/1 test/1", "only one class"), ("test/0 test/1", "No image is left")]
)
def test_train_does_not_reassign_test_images(write_images, tmp_path, directories, message):
    root = write_images(*(f"{directory}/{index}.png" for directory in directories.split() for index in range(20)))
    with pytest.raises(InputError, match=message):
        train(root, tmp_path / "model", quick=True, parameters={"pretrained": False})


def test_test_patient_is_excluded_from_training_and_reported_as_leakage(write_images):
    train_paths = [f"train/{patient % 2}/patient{patient}/a.png" for patient in range(20)]
    dataset = load_dataset(write_images(*train_paths, "test/0/patient0/b.png", "test/1/patient99/b.png"))
    split = make_split(dataset, "official")
    assert sorted(dataset.manifest.path[[*split.train, *split.validation]]) == sorted(train_paths[1:])
    audit = audit_dataset(dataset)
    assert audit["patients"] == 21
    assert audit["patients_across_test"] == 1
    assert audit["leakage"][0]["same_patient"] == 0.5


@pytest.mark.parametrize("path_template", ["export {}/IM-0001-0001.jpeg", "IM-0001-{:04}.jpeg", "{}.png"])
def test_leakage_is_unknown_without_patient_ids(write_images, capsys, path_template):
    root = write_images(*(f"{index % 2}/{path_template.format(index)}" for index in range(40)))
    assert main(["audit", "--data", str(root), "--json"]) == 0
    captured = capsys.readouterr()
    audit = json.loads(captured.out)
    assert audit["patients"] is None
    assert [row["same_patient"] for row in audit["leakage"]] == [None, None]
    assert "Labels: 20 normal and 20 pneumonia" in captured.err
    assert "Patients: unknown. Splits: none" in captured.err


def test_images_are_detected_by_content_and_other_files_are_logged(write_images, capsys):
    root = write_images("NORMAL/a.webp", "NORMAL/b.jfif", "PNEUMONIA/c.gif", "PNEUMONIA/d.png")
    (root / "PNEUMONIA/d.png").rename(root / "PNEUMONIA/d.png.download")
    (root / "NORMAL/e.heic").write_bytes(b"unsupported format")
    assert len(load_dataset(root)) == 4
    assert "e.heic" in capsys.readouterr().err


@pytest.mark.parametrize("unreadable_directory", ["NORMAL/more", "PNEUMONIA"])
def test_unreadable_directory_is_reported(write_images, monkeypatch, unreadable_directory):
    root = write_images("NORMAL/a.png", "NORMAL/more/b.png", "PNEUMONIA/c.png")
    original_scandir = os.scandir

    def mock_scandir(path):  # chmod has no effect if the tests run as root
        if str(path).endswith(unreadable_directory):
            raise PermissionError(errno.EACCES, "Permission denied", path)
        return original_scandir(path)

    monkeypatch.setattr(os, "scandir", mock_scandir)
    with pytest.raises(InputError, match=unreadable_directory):
        load_dataset(root)
    notes = predict(root).set_index("image").note
    assert notes[str(root / unreadable_directory)].startswith("not scored")


def test_non_utf8_path_is_supported(write_images, tmp_path):
    root = write_images("NORMAL/a.png", os.fsdecode(b"PNEUMONIA/r\xf6ntgen/caf\xe9.png"))
    assert load_dataset(root).manifest.image.tolist() == ["a.png", "caf\\udce9.png"]
    assert len(predict(root)) == 2
    assert main(["evaluate", "--data", str(root), "--out", str(tmp_path / "out")]) == 0
