"""Workbooks, archives that contain a label table, prediction files, and the package's own CSV files."""

import io
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest

from pneumo_keras.data import archives, load_dataset, make_split, table_files
from pneumo_keras.evaluation.prediction_files import read_prediction_file
from pneumo_keras.messages import InputError
from pneumo_keras.storage.csv_io import read_csv, write_csv

ROWS = [["file", "label", "patient"], ["a.png", 0, 7], ["b.png", 1, 7], ["c.png", 1, 8]]
EXPECTED = [["a.png", 0, "1"], ["b.png", 1, "1"], ["c.png", 1, "2"]]


def load_rows(path, **options):
    return load_dataset(path, **options).manifest[["image", "label", "patient"]].to_numpy().tolist()


@pytest.fixture
def save_workbook(write_images):
    path = write_images("a.png", "b.png", "c.png") / "labels.xlsx"

    def save_workbook(cells=(), merged_ranges=(), replacement=(b"", b"")):
        workbook = openpyxl.Workbook()
        for row in ROWS:
            workbook.active.append(row)
        for coordinate, value in dict(cells).items():
            workbook.active[coordinate] = value
        for merged_range in merged_ranges:
            workbook.active.merge_cells(merged_range)
        buffer = io.BytesIO()
        workbook.save(buffer)
        with zipfile.ZipFile(buffer) as source, zipfile.ZipFile(path, "w") as target:
            assert any(replacement[0] in source.read(name) for name in source.namelist())
            for name in source.namelist():
                target.writestr(name, source.read(name).replace(*replacement))
        return path

    return save_workbook


def test_merged_cells_apply_to_each_row(save_workbook):
    assert load_rows(save_workbook(merged_ranges=["C2:C3", "B3:B4"])) == EXPECTED


@pytest.mark.parametrize("coordinate", ["XFD1", "XFD3", "XFD6000", "XFD1048576", "C1048576"])
def test_stray_cell_is_ignored(save_workbook, coordinate):
    assert load_rows(save_workbook({coordinate: "x"})) == EXPECTED


@pytest.mark.parametrize(
    "replacement",
    [
        (b"</fills>", b"<fill/></fills>"),
        (b'<family val="2"', b'<family val="34"'),
        (b'<color theme="1"', b'<color rgb="red"'),
        (b'<c r="A2"', b'<c s="99" r="A2"'),
        (b"<sheetPr", b'<sheetPr synchVertical="1"'),
        (b'ref="A1:C4"', b'ref="A1"'),
        (b"<v>7</v>", b"<v>7.0E+0</v>"),
    ],
)
def test_workbook_styles_and_metadata_are_ignored(save_workbook, replacement):
    assert load_rows(save_workbook(replacement=replacement)) == EXPECTED


def test_patient_id_that_excel_truncated_raises(save_workbook):
    with pytest.raises(InputError, match=r"row 4: .*Store the ids as text"):
        load_dataset(save_workbook({"C4": 1234567890123450}))


@pytest.mark.parametrize("limit_name", ["MAX_TABLE_BYTES", "MAX_TABLE_CELLS"])
def test_oversized_table_raises(save_workbook, monkeypatch, limit_name):
    workbook_path = save_workbook()
    pd.DataFrame(ROWS).to_csv(workbook_path.with_suffix(".csv"))
    monkeypatch.setattr(table_files, limit_name, 5)
    for path in (workbook_path, workbook_path.with_suffix(".csv")):
        with pytest.raises(InputError, match="the limit"):
            load_dataset(path)


@pytest.fixture
def write_zip(write_images, tmp_path, cold_cache):
    def write_zip(image_names, tables):
        root = write_images("0.png", "1.png")
        with zipfile.ZipFile(tmp_path / "data.zip", "w") as archive:
            for index, name in enumerate(image_names):
                archive.writestr(name, (root / f"{index}.png").read_bytes())
            for name, text in tables.items():
                archive.writestr(name, text)
        return tmp_path / "data.zip"

    return write_zip


@pytest.mark.parametrize(
    ("table_name", "prefix"),
    [
        ("data/labels.csv", "scans/"),
        ("data\\labels.csv", "scans\\"),
        ("data/tables/labels.csv", "../scans/"),
        ("data/tables/labels.csv", ""),
    ],
)
def test_label_table_in_archive_is_read(write_zip, table_name, prefix):
    text = f"file,label,patient\n{prefix}a.png,clear,7\n{prefix}b.png,LRTI,7\n"
    other_files = {"README.txt": "Ward 3", "data/~$labels.xlsx": "lock", "data\\scans\\": ""}
    path = write_zip(["data\\scans\\a.png", "data/scans/b.png"], {table_name: text, **other_files})
    assert load_rows(path, positive="LRTI") == EXPECTED[:2]


def test_several_label_tables_need_class_directories(write_zip):
    tables = {"x.csv": "file,label\na.png,0\n", "y.csv": "file,label\nb.png,1\n"}
    assert len(load_dataset(write_zip(["NORMAL\\a.png", "PNEUMONIA\\b.png"], tables))) == 2
    with pytest.raises(InputError, match=r"several label tables.*\n  x.csv\n  y.csv"):
        load_dataset(write_zip(["a.png", "b.png"], tables))


def test_label_table_in_archive_cannot_list_outside_files(write_zip, tmp_path):
    path = write_zip(["a.png"], {"labels.csv": f"file,label\na.png,0\n{tmp_path}/images/1.png,1\n"})
    with pytest.raises(InputError, match="row 3: no file"):
        load_dataset(path)


@pytest.mark.parametrize("encoding", ["cp850", "utf-8"])
def test_zip_names_without_declared_encoding_are_decoded(write_zip, encoding):
    encoded_name = "Søren é".encode(encoding)
    placeholder = "#" * len(encoded_name)
    path = write_zip([f"{placeholder}.png", "b.png"], {"labels.csv": "file,label\nSøren é.png,0\nb.png,1\n"})
    path.write_bytes(path.read_bytes().replace(placeholder.encode(), encoded_name))
    assert load_dataset(path).manifest.image.tolist() == ["Søren é.png", "b.png"]


def test_oversized_npz_is_rejected_before_it_is_read(tmp_path, monkeypatch):
    np.savez_compressed(tmp_path / "a.npz", train_images=np.zeros((2, 99, 99), "uint8"), train_labels=[0, 1])
    monkeypatch.setattr(archives, "MAX_NPZ_BYTES", 10_000)
    monkeypatch.setattr(np, "load", pytest.fail)
    with pytest.raises(InputError, match="the limit"):
        load_dataset(tmp_path / "a.npz")


def test_npz_that_declares_a_huge_shape_raises(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        for name in ("train_images.npy", "train_labels.npy"):
            with archive.open(name, "w") as file:
                np.lib.format.write_array_header_1_0(file, {"descr": "|u1", "fortran_order": False, "shape": (10**18,)})
    with pytest.raises(InputError, match="needs the arrays"):
        load_dataset(tmp_path / "a.npz")


@pytest.fixture
def read_probabilities(demo, tmp_path):
    def read_probabilities(column_name, first_cell, other_cell):
        names = demo.manifest.image[make_split(demo, "official").test].tolist()
        table = pd.DataFrame({"image": names, column_name: [first_cell] + [other_cell] * (len(names) - 1)})
        table.to_csv(tmp_path / "model.csv", index=False)
        return read_prediction_file(tmp_path / "model.csv", demo)[0].probability[:2].tolist()

    return read_probabilities


@pytest.mark.parametrize(
    "column",
    [
        ("probability", "97.5%", "0.5%"),
        ("probability", "97,5\xa0%", "0,5 %"),
        ("Probability (%)", "97.5", "0.5"),
        ("Probability (%)", "0.975", "0.005"),
    ],
)
def test_percentages_are_converted(read_probabilities, column):
    assert read_probabilities(*column) == pytest.approx([0.975, 0.005])


@pytest.mark.parametrize("cells", [("0.5", "97%"), ("101%", "5%"), ("97", "0.5")])
def test_ambiguous_percentages_raise(read_probabilities, cells):
    with pytest.raises(InputError, match=r"row 2 .*percentage"):
        read_probabilities("probability", *cells)


def test_every_text_column_round_trips():
    texts = ["=1+1", "-1 to 3", "'quoted'", "''", "@a", "+b", "plain"]
    table = pd.DataFrame({"image": texts, "note": texts, "value": range(-3, 4), "flag": True})
    buffer = io.StringIO()
    write_csv(table, buffer)
    pd.testing.assert_frame_equal(read_csv(io.StringIO(buffer.getvalue())), table)
