"""The files that the rows of a label table match."""

import unicodedata

import pytest

from pneumo_keras.data import load_dataset
from pneumo_keras.messages import InputError

SITES = ["Bern", "Graz", "Lyon"]
LAYOUTS = {
    "single_directory": lambda index: "scans",
    "numbered_directories": lambda index: f"images_{index // 4:03}/images",
    "directory_per_patient": lambda index: f"patient{index}",
    "named_by_a_column": lambda index: SITES[index % 3],
    "split_and_class": lambda index: f"{'train' if index < 8 else 'test_set'}/{['NORMAL', 'PNEUMONIA'][index % 2]}",
}


@pytest.fixture
def write_layout(write_images):
    def write_layout(layout, moved_directory=None):
        directories = [LAYOUTS[layout](index) for index in range(12)]
        directories[3] = moved_directory or directories[3]
        root = write_images(*(f"{directory}/{index}.png" for index, directory in enumerate(directories)))
        rows = [f"{index}.png,{index % 2},{SITES[index % 3]}" for index in range(12)]
        (root / "labels.csv").write_text("\n".join(["file,label,site", *rows]))
        return root / "labels.csv"

    return write_layout


@pytest.mark.parametrize("layout", LAYOUTS)
def test_file_names_match_in_a_series_of_directories(write_layout, layout):
    expected = {f"{LAYOUTS[layout](index)}/{index}.png" for index in range(12)}
    assert set(load_dataset(write_layout(layout)).manifest.path) == expected


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("directory", ["old export", "backup/{}", "{}/thumbnails", "{}_old"])
def test_file_outside_the_series_is_rejected(write_layout, layout, directory):
    with pytest.raises(InputError, match=r"labels.csv:\n  row 5: no file '3.png'[^\n]*$"):
        load_dataset(write_layout(layout, directory.format(LAYOUTS[layout](3))))


@pytest.mark.parametrize(
    ("layout", "directory"),
    [
        ("split_and_class", "train/NORMAL"),
        ("split_and_class", "train_old/PNEUMONIA"),
        ("named_by_a_column", "Graz"),
        ("single_directory", "scans2"),
    ],
)
def test_file_in_the_directory_of_other_rows_is_rejected(write_layout, layout, directory):
    with pytest.raises(InputError, match="row 5: no file"):
        load_dataset(write_layout(layout, directory))


@pytest.mark.parametrize("prefix", ["", "é/", "É\\", "{root}/é/", "C:\\data\\é\\"])
@pytest.mark.parametrize(("disk_form", "table_form"), [("NFC", "NFD"), ("NFD", "NFC")])
def test_unicode_forms_match(write_images, prefix, disk_form, table_form):
    root = write_images(*(unicodedata.normalize(disk_form, name) for name in ["é/Zoé.png", "é/b.png"]))
    text = f"file,label\n{prefix}Zoé.png,0\n{prefix}b.png,1\n".format(root=root)
    (root / "labels.csv").write_text(unicodedata.normalize(table_form, text), encoding="utf-8")
    assert load_dataset(root / "labels.csv").manifest.image[0] == unicodedata.normalize(disk_form, "Zoé.png")
