"""The fingerprints, splits and pixels on which the reference results depend."""

import hashlib

import pytest

from pneumo_keras.data import load_dataset, make_split, read_image
from pneumo_keras.storage.hashing import compute_hash


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "split_names", "fingerprint", "split_hash", "pixel_hash"),
    [
        (
            "kermany-224",
            ["grouped", "random", "official"],
            "47e4ff50656238f95a1e9219",
            "a615f3bbc97faa404759220e",
            "60ee4a94b1af3e69791261a3",
        ),
        (
            "kermany-test-originals",
            ["grouped", "random"],
            "433601a6402358c3e5210da9",
            "e13479779e4a6c6575eb6edc",
            "1c20deb4bab3421a7f25f2b6",
        ),
        (
            "rsna-pediatric/labels.csv",
            ["grouped", "random"],
            "a70aa84b9416f70385415a6f",
            "a20db77ead5ef68b191964fb",
            "583f87579a37fc7bbd9ebf20",
        ),
    ],
)
def test_reference_datasets_are_unchanged(real_data, source, split_names, fingerprint, split_hash, pixel_hash):
    dataset = load_dataset(real_data / source)
    assert dataset.fingerprint == fingerprint
    splits = [make_split(dataset, name, seed) for name in split_names for seed in (0, 1)]
    assert compute_hash([[rows.tolist() for rows in split.subsets.values()] for split in splits]) == split_hash
    checksums = [hashlib.sha256(read_image(path, 64)).hexdigest() for path in dataset.paths[::20]]
    assert compute_hash(checksums) == pixel_hash
