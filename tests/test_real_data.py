"""Known values of the real radiographs. These tests run when PNEUMO_TEST_DATA is set."""

import numpy as np
import pandas as pd
import pytest

from pneumo_keras import reproduce
from pneumo_keras.data import audit, load_dataset, make_split, texture
from pneumo_keras.data.kermany import is_kermany_test_set
from pneumo_keras.studies.discovery import find_study

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def resized_kermany(real_data):
    return load_dataset(real_data / "kermany-224")


@pytest.fixture(scope="module")
def original_test_set(real_data):
    return load_dataset(real_data / "kermany-test-originals")


def test_audit_returns_the_known_counts_and_leakage(resized_kermany):
    result = audit.audit_dataset(resized_kermany)
    expected = {
        "images": 5856,
        "distinct_images": 5824,
        "duplicate_groups": 30,
        "duplicate_groups_across_test": 0,
        "duplicate_groups_across_patients": 1,
        "near_duplicate_groups": 30,
        "near_duplicate_groups_across_test": 0,
        "redundant_copies_in_test": 6,
        "patients": 4097,
        "patients_in_test": 428,
        "patients_across_test": 0,
    }
    assert {name: result[name] for name in expected} == expected
    assert [row["same_patient"] for row in result["leakage"]] == [0, pytest.approx(0.39, abs=0.02), 0]


def test_kermany_copies_are_recognized(resized_kermany, original_test_set):
    assert resized_kermany.is_kermany
    assert resized_kermany.is_resized
    assert is_kermany_test_set(original_test_set.manifest)
    assert not original_test_set.is_resized


def test_random_split_has_the_published_sizes(resized_kermany):
    split = make_split(resized_kermany, "random")
    assert [len(rows) for rows in split.subsets.values()] == [4684, 586, 586]


def test_image_width_predicts_the_test_labels(original_test_set):
    assert audit.measure_shortcuts(original_test_set)["width"] == pytest.approx(0.950, abs=5e-4)


def test_all_color_originals_are_pneumonia_training_images(resized_kermany, real_data):
    original_headers = pd.read_csv(real_data / "kermany-originals.csv")
    paths = resized_kermany.manifest.path.str.removeprefix("chest_xray/")
    manifest = resized_kermany.manifest[["label", "folder"]].assign(path=paths).merge(original_headers, on="path")
    color_rows = manifest[audit.extract_header_features(manifest).colour == 1]
    assert color_rows.value_counts(["folder", "label"]).to_dict() == {("train", 1): 283}


def test_texture_features_match_table_1_to_the_printed_precision(original_test_set):
    labels = original_test_set.manifest.label
    paper_rows = np.concatenate([np.flatnonzero(labels == 0)[:49], np.flatnonzero(labels == 1)[:48]])
    features = texture.extract_texture_features(original_test_set.subset(paper_rows))
    features = features.rename(columns=lambda name: name.removeprefix("image_"))
    claims = [claim for claim in find_study("texture-mlp").claims if claim.name.startswith("Table 1")]
    assert len(claims) == 14
    for claim in claims:
        feature, aggregation = claim.name.removeprefix("Table 1: ").split(", ")
        assert claim.format(features[feature].agg(aggregation)) == claim.printed


def test_decoded_originals_match_the_resized_copy(resized_kermany, original_test_set):
    resized_pixels = resized_kermany.pixels()[np.flatnonzero(resized_kermany.manifest.folder == "test")]
    errors = np.abs(resized_pixels.astype(np.int16) - original_test_set.pixels()).mean(axis=(1, 2))
    assert errors.max() < 3.5  # the copy's JPEG noise


def test_recorded_manifest_matches_the_real_images(resized_kermany, real_data):
    recorded = load_dataset("recorded")
    columns = ["image", "label", "folder", "patient", "group"]
    assert resized_kermany.manifest[columns].to_numpy().tolist() == recorded.manifest[columns].to_numpy().tolist()
    checksums = pd.read_csv(real_data / "kermany-originals.csv").sha256
    assert sorted(recorded.manifest.sha256) == sorted(checksums)
    expected_means = resized_kermany.class_means.astype(int)
    np.testing.assert_allclose(recorded.class_means, expected_means, atol=2)  # the copy's JPEG noise


def test_new_texture_run_is_inside_the_reference_interval(real_data, tmp_path):
    [outcome] = reproduce("texture-mlp", data=real_data / "kermany-test-originals", seeds=[7], out=tmp_path)
    assert outcome.summary.endswith("20 of 20 results lie inside the reference interval"), outcome.summary


def test_nih_label_table_has_the_known_image_and_patient_counts(real_data):
    manifest = load_dataset(real_data / "nih-sample/labels.csv").manifest
    assert len(manifest) == 523
    assert manifest.patient.nunique() == 347
