"""Near-duplicate detection, in the audit and in bundles."""

import io
import tracemalloc
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from PIL import Image, ImageOps
from scipy.sparse.csgraph import connected_components

from pneumo_keras.bundles.bundle import Bundle
from pneumo_keras.bundles.perceptual_hashes import compute_perceptual_hashes, concatenate_hashes, find_near_duplicates
from pneumo_keras.bundles.preprocessing import preprocess_file
from pneumo_keras.data import load_dataset
from pneumo_keras.data.audit import audit_dataset, measure_leakage
from pneumo_keras.data.near_duplicates import compute_perceptual_hash, group_near_duplicates

FIXTURES_DIRECTORY = Path(__file__).with_name("fixtures")
STORED_HASH = (
    "697675aa27be15e5fa08a061d458a32780f0aa9f3945a5beafd644269eef3127c23bc86c"
    "c330a60988583954758f53b34822e376be04e897a829fbe641ce1051a39b1df3a553ad02"
)


def recompress(image, quality=75):
    file = io.BytesIO()
    image.save(file, "JPEG", quality=quality)
    return Image.open(file)


TRANSFORMS = {
    "recompressed": lambda image: recompress(image, quality=50),
    "resized": lambda image: image.resize((150, 130)),
    "black border": lambda image: ImageOps.expand(image, 11),
    "uneven white border": lambda image: recompress(ImageOps.expand(image, (30, 5, 3, 41), 255)),
    "lower contrast": lambda image: image.point(lambda level: 30 + 0.6 * level),
}


def create_textured_image(seed):
    pixels = np.random.RandomState(seed).randint(0, 256, (28, 28), "uint8")
    return Image.fromarray(pixels).resize((224, 224))


def hash_files(paths):
    return compute_perceptual_hashes(preprocess_file(path, 224, keep_untrimmed=True) for path in paths)


def hash_images(images, directory):
    paths = []
    for index, image in enumerate(images):
        paths.append(directory / f"{index}.bmp")
        image.save(paths[-1])
    return hash_files(paths)


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_bundle_hashes_match_copies_and_no_other_images(tmp_path, transform):
    images = [create_textured_image(seed) for seed in range(8)]
    is_matched = find_near_duplicates(hash_images(map(transform, images), tmp_path), hash_images(images[:4], tmp_path))
    assert is_matched.tolist() == [True] * 4 + [False] * 4


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_audit_reports_copies_in_the_test_set(tmp_path, transform):
    for index, seed in enumerate([0, 1, 2, 3, 0, 1, 2, 4]):
        is_test = index >= 4
        path = tmp_path / ("test" if is_test else "train") / str(index % 2) / f"{index}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        image = create_textured_image(seed)
        (transform(image) if is_test else image).save(path)
    audit = audit_dataset(load_dataset(tmp_path))
    assert audit["duplicate_groups"] == 0
    assert audit["near_duplicate_groups_across_test"] == 3
    assert audit["near_duplicate_groups_across_labels"] == 0
    assert audit["leakage"][0]["near_duplicate"] == 0.75


def test_near_duplicates_are_unknown_for_recorded_data():
    dataset = load_dataset("recorded")
    assert audit_dataset(dataset)["near_duplicate_groups"] is None
    assert list(measure_leakage(dataset, range(1))[0]) == ["split", "test_images", "same_patient", "same_file"]


def test_concatenated_hashes_match_images_of_both_formats(tmp_path):
    hashes = hash_images(map(create_textured_image, range(3)), tmp_path)
    reference_hashes = concatenate_hashes(hashes[:1], hashes[1:2, :4])
    assert find_near_duplicates(hashes, reference_hashes).tolist() == [True, True, False]


def test_stored_legacy_hashes_match_their_training_images(demo):
    bundle = Bundle(FIXTURES_DIRECTORY / "0.5.1/bundle")
    hashes = compute_perceptual_hashes(bundle.preprocess_file(path, keep_untrimmed=True) for path in demo.paths)
    assert find_near_duplicates(hashes, bundle.training_hashes).sum() >= len(bundle.training_hashes)


def test_hash_stays_compatible_with_stored_bundles():
    stored_hash = np.frombuffer(bytes.fromhex(STORED_HASH), "<u8")
    actual_hash = compute_perceptual_hash(np.asarray(create_textured_image(0)))
    assert np.bitwise_count(actual_hash ^ stored_hash).sum() <= 4  # rounding may flip a coefficient near zero


def test_groups_are_transitive():
    bit_counts = np.array([0, 140, 400, 70])
    hashes = np.packbits(np.arange(576) < bit_counts[:, None], axis=1).view("<u8")
    groups = group_near_duplicates(hashes)
    assert (groups == groups[0]).tolist() == [True, True, False, True]


@pytest.mark.parametrize("seed", range(3))
def test_groups_equal_those_from_comparing_all_pairs(seed):
    rng = np.random.RandomState(seed)
    originals = rng.rand(60, 576) < 0.5
    bits = originals[rng.randint(60, size=200)] ^ (rng.rand(200, 576) < 0.08)  # two copies differ by about 85 bits
    _, expected = connected_components((bits[:, None] != bits).sum(axis=2) <= 80)
    groups = group_near_duplicates(np.packbits(bits, axis=1).view("<u8"))
    np.testing.assert_array_equal(groups[:, None] == groups, expected[:, None] == expected)


def test_few_pairs_of_unrelated_hashes_are_compared(monkeypatch):
    hashes = np.random.RandomState(0).randint(0, 256, (2000, 72), "uint8").view("<u8")
    count_bits = Mock(wraps=np.bitwise_count)
    monkeypatch.setattr(np, "bitwise_count", count_bits)
    assert len(set(group_near_duplicates(hashes))) == len(hashes)
    assert sum(len(call.args[0]) for call in count_bits.call_args_list) < len(hashes)


def test_grouping_stores_no_pairs():
    hashes = np.ones((2000, 9), "<u8")
    tracemalloc.start()
    groups = group_near_duplicates(hashes)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(set(groups)) == 1
    assert peak_bytes < len(hashes) ** 2


@pytest.mark.slow
@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_hashes_match_copies_of_real_radiographs(real_data, tmp_path, transform):
    paths = sorted(real_data.glob("kermany-224/**/train/*/*.jpeg"))[::100]
    copies = [transform(Image.open(path).convert("L")) for path in paths]
    assert find_near_duplicates(hash_images(copies, tmp_path), hash_files(paths)).mean() >= 0.98


@pytest.mark.slow
def test_only_true_copies_match_kermany_training_images(real_data):
    training_hashes = hash_files(real_data.glob("kermany-224/**/train/*/*.jpeg"))
    paths = [*real_data.glob("kermany-224/**/test/*/*.jpeg"), *real_data.glob("rsna-pediatric/images/*")]
    is_matched = find_near_duplicates(hash_files(paths), training_hashes)
    # This file is a resized copy of Kermany's NORMAL2-IM-1301-0001.jpeg.
    assert [path.name for path in np.array(paths)[is_matched]] == ["869e160d-9d79-42dc-beab-04bd3607862a.png"]
