"""`load_dataset` on directories, archives, synthetic images and saved manifests."""

import io
import os
import shutil
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from pneumo_keras.data import archives, load_dataset
from pneumo_keras.data.manifest import get_recorded_columns
from pneumo_keras.data.synthetic import write_synthetic_dataset
from pneumo_keras.messages import InputError
from pneumo_keras.storage.csv_io import write_csv

KAGGLE_IMAGE_PATHS = [
    "chest_xray/train/NORMAL/IM-0007-0001.jpeg",
    "chest_xray/train/NORMAL/IM-0007-0001-0002.jpeg",
    "chest_xray/train/NORMAL/NORMAL2-IM-0007-0001.jpeg",
    "chest_xray/train/PNEUMONIA/person10_virus_3_1.jpeg",
    "chest_xray/val/PNEUMONIA/person2_virus_1.jpeg",
    "chest_xray/test/PNEUMONIA/person2_bacteria_4.jpeg",
]
KAGGLE_IGNORED_PATHS = [
    "chest_xray/__MACOSX/chest_xray/test/NORMAL/._IM-1.jpeg",
    "chest_xray/train/NORMAL/.DS_Store",
    "chest_xray/train/NORMAL/._IM-1.jpeg",
]
LEGACY_DEMO_REPORTS_DIRECTORY = Path(__file__).parent / "fixtures/0.5.1/reports"


@pytest.fixture
def kaggle_directory(write_images):
    """Kaggle's layout, with its nested copy of every image and its macOS metadata files."""
    root_directory = write_images(*KAGGLE_IMAGE_PATHS)
    shutil.copytree(root_directory / "chest_xray", root_directory / "copy")
    (root_directory / "copy").rename(root_directory / "chest_xray/chest_xray")
    for path in KAGGLE_IGNORED_PATHS:
        (root_directory / path).parent.mkdir(parents=True, exist_ok=True)
        (root_directory / path).write_text("metadata")
    return root_directory


def test_kaggle_layout_lists_each_image_once_with_its_patient(kaggle_directory):
    manifest = load_dataset(kaggle_directory).manifest
    assert manifest[["patient", "folder", "kind"]].to_numpy().tolist() == [
        ["IM-0007", "train", "normal"],
        ["IM-0007", "train", "normal"],
        ["NORMAL2-IM-0007", "train", "normal"],
        ["person2_bacteria", "test", "bacterial"],
        ["person2_virus", "val", "viral"],
        ["person10_virus", "train", "viral"],
    ]


def test_mendeley_v3_layout_excludes_retinal_scans(write_images):
    root_directory = write_images(
        "CellData/OCT/train/NORMAL/NORMAL-1-1.jpeg",
        "CellData/OCT/train/CNV/CNV-1-1.jpeg",
        "CellData/chest_xray/train/NORMAL/NORMAL-28501-0001.jpeg",
        "CellData/chest_xray/train/NORMAL/NORMAL-28501-0002.jpeg",
        "CellData/chest_xray/test/PNEUMONIA/BACTERIA-40699-0001.jpeg",
        "CellData/chest_xray/test/PNEUMONIA/VIRUS-40699-0001.jpeg",
    )
    manifest = load_dataset(root_directory).manifest
    assert manifest.patient.tolist() == ["NORMAL-28501", "NORMAL-28501", "BACTERIA-40699", "VIRUS-40699"]
    assert manifest.kind.tolist() == ["normal", "normal", "bacterial", "viral"]


def test_numbered_subdirectories_disambiguate_names_but_are_not_labels_or_patients(write_images):
    manifest = load_dataset(write_images("Normal/1/x.PNG", "pneumonia/0/x.PNG", "pneumonia/y.bmp")).manifest
    assert manifest[["image", "label"]].to_numpy().tolist() == [["1/x.PNG", 0], ["0/x.PNG", 1], ["y.bmp", 1]]
    assert manifest.patient.is_unique
    assert (manifest.patient_source == "").all()


def test_duplicate_across_train_and_test_is_kept_in_one_group(write_images):
    root_directory = write_images("a/train/NORMAL/x.png", "a/train/PNEUMONIA/y.png", "test/NORMAL/x.png")
    shutil.copy(root_directory / "a/train/NORMAL/x.png", root_directory / "test/NORMAL/x.png")
    manifest = load_dataset(root_directory).manifest
    assert len(manifest) == 3
    assert manifest.group.nunique() == 2


def test_symbolic_links_are_followed_without_cycles(write_images, tmp_path):
    root_directory = write_images("NORMAL/a.png", "PNEUMONIA/b.png")
    (root_directory / "PNEUMONIA").rename(tmp_path / "target")
    (root_directory / "PNEUMONIA").symlink_to(tmp_path / "target")
    (root_directory / "NORMAL/parent").symlink_to(root_directory)
    assert load_dataset(root_directory).manifest.image.tolist() == ["a.png", "b.png"]


def test_unknown_class_directory_is_rejected(write_images):
    with pytest.raises(InputError, match="COVID"):
        load_dataset(write_images("NORMAL/a.png", "PNEUMONIA/b.png", "COVID/c.png"))


@pytest.mark.parametrize("archive_format", ["zip", "gztar"])
def test_archive_has_the_same_manifest_as_its_directory(kaggle_directory, tmp_path, archive_format):
    archive_path = shutil.make_archive(str(tmp_path / "download"), archive_format, kaggle_directory)
    pd.testing.assert_frame_equal(load_dataset(archive_path).manifest, load_dataset(kaggle_directory).manifest)


def test_archive_cannot_write_outside_the_extraction_directory(cold_cache, tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("../../../escaped", "text")
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        archive.addfile(tarfile.TarInfo("../../../escaped"), io.BytesIO())
    for name in ("a.zip", "a.tar"):
        with pytest.raises(InputError):
            load_dataset(tmp_path / name)
    assert not (tmp_path / "escaped").exists()


@pytest.mark.parametrize("archive_format", ["zip", "gztar"])
@pytest.mark.parametrize("limit_name", ["MAX_ARCHIVE_BYTES", "MAX_ARCHIVE_FILES"])
def test_oversized_archive_is_rejected_before_extraction(
    kaggle_directory, cold_cache, tmp_path, monkeypatch, archive_format, limit_name
):
    archive_path = shutil.make_archive(str(tmp_path / "download"), archive_format, kaggle_directory)
    monkeypatch.setattr(archives, limit_name, 5)
    monkeypatch.setattr(zipfile.ZipFile, "extractall", pytest.fail)
    monkeypatch.setattr(tarfile.TarFile, "extractall", pytest.fail)
    with pytest.raises(InputError, match="the limit"):
        load_dataset(archive_path)


def test_archive_is_extracted_again_after_cached_files_are_deleted(kaggle_directory, cold_cache, tmp_path):
    archive_path = shutil.make_archive(str(tmp_path / "download"), "zip", kaggle_directory)
    dataset = load_dataset(archive_path)
    shutil.rmtree(dataset.root / "chest_xray/chest_xray")
    dataset.paths[0].unlink()
    assert load_dataset(archive_path).fingerprint == dataset.fingerprint


def test_tar_file_truncated_between_members_is_rejected(kaggle_directory, cold_cache, tmp_path):
    archive_path = shutil.make_archive(str(tmp_path / "download"), "tar", kaggle_directory)
    with tarfile.open(archive_path) as archive:
        last_member_offset = archive.getmembers()[-1].offset
    os.truncate(archive_path, last_member_offset)
    with pytest.raises(InputError, match="truncated or corrupt"):
        load_dataset(archive_path)


def test_synthetic_dataset_is_deterministic(demo, tmp_path):
    write_synthetic_dataset(tmp_path)
    assert load_dataset(tmp_path).fingerprint == demo.fingerprint


def test_synthetic_dataset_has_a_test_set_repeated_patients_and_varied_sizes(demo):
    assert demo.has_official_split
    assert not demo.is_resized
    assert not demo.is_kermany
    assert 100 < demo.manifest.patient.nunique() < len(demo)


def save_manifest(manifest, class_means, directory):
    write_csv(get_recorded_columns(manifest), directory / "images.csv")
    Image.fromarray(np.concatenate(class_means)).save(directory / "class-means.png")


def test_saved_manifest_restores_the_synthetic_dataset_without_its_pixels(demo, tmp_path):
    save_manifest(demo.manifest, demo.class_means, tmp_path)
    dataset = load_dataset(tmp_path)
    assert dataset.is_recorded
    assert dataset.is_demo
    assert dataset.fingerprint == demo.fingerprint
    np.testing.assert_array_equal(dataset.class_means, demo.class_means)
    with pytest.raises(InputError, match="needs images"):
        dataset.pixels()


def test_saved_manifest_with_one_different_name_is_not_demo_or_public(demo, tmp_path):
    manifest = demo.manifest.copy()
    manifest.loc[0, "image"] = "private-name.jpeg"
    save_manifest(manifest, demo.class_means, tmp_path)
    dataset = load_dataset(tmp_path)
    assert not dataset.is_demo
    assert not dataset.is_public


@pytest.mark.parametrize("study_name", ["small-cnn", "my-paper"])
def test_demo_report_of_release_0_5_1_loads_as_demo(study_name):
    dataset = load_dataset(LEGACY_DEMO_REPORTS_DIRECTORY / study_name)
    assert dataset.is_recorded
    assert dataset.is_demo


def test_recorded_source_is_the_original_kermany_dataset():
    dataset = load_dataset("recorded")
    assert dataset.is_recorded
    assert not dataset.is_demo
    assert dataset.description == "5,856 Kermany radiographs"


def test_directory_with_a_copied_manifest_but_no_class_means_loads_its_images(write_images):
    root_directory = write_images("NORMAL/a.png", "PNEUMONIA/b.png")
    write_csv(get_recorded_columns(load_dataset(root_directory).manifest), root_directory / "images.csv")
    assert not load_dataset(root_directory).is_recorded


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_label_table_named_images_csv_is_not_a_saved_manifest(write_images, encoding):
    root_directory = write_images("NORMAL/a.png", "PNEUMONIA/b.png")
    (root_directory / "images.csv").write_text("image,label\na.png,0\nb.png,1\n", encoding=encoding)
    assert not load_dataset(root_directory).is_recorded
    write_images("class-means.png")
    with pytest.raises(InputError, match="NORMAL"):  # the directory scan finds an image without a class
        load_dataset(root_directory)
