"""Label tables: file formats, column roles and file matching."""

import pytest

from pneumo_keras.data import load_dataset
from pneumo_keras.messages import InputError

BASE_TABLE = "file,label,patient_id\nscans/a.png,NORMAL,007\nscans/b.png,PNEUMONIA,7\nscans/c.png,PNEUMONIA,12\n"


def append_column(name, values):
    return "\n".join(f"{line},{cell}" for line, cell in zip(BASE_TABLE.splitlines(), [name, *values], strict=True))


TABLE_VARIANTS = {
    "base": BASE_TABLE,
    "excel_export": "\ufeff" + BASE_TABLE.replace(",", ";").replace("\n", "\r\n") + ";;\r\n",
    "tab_delimited": BASE_TABLE.replace(",", "\t"),
    "title_and_empty_rows": "Ward 3, January\n\n" + BASE_TABLE.replace("\n", "\n\n"),
    "spaces_and_case": BASE_TABLE.replace(",", " , ").swapcase(),
    "numeric_labels": BASE_TABLE.replace("NORMAL", "0").replace("PNEUMONIA", "1.0").replace(",12", ",12.0"),
    "backslashes": BASE_TABLE.replace("scans/", "scans\\"),
    "absolute_paths": BASE_TABLE.replace("scans/", "C:\\Users\\me\\scans\\"),
    "file_names": BASE_TABLE.replace("scans/", "").replace("file,label", "Image Name,Diagnosis"),
    "multiline_cell": BASE_TABLE.replace("_id\n", "_id,note\n").replace("007", '007,"cough, fever.\nbetter, 3 days"'),
    "patient_name_and_id": append_column("Patient Name", ["A", "", "A"]),
    "old_mac_line_ends": BASE_TABLE.replace("\n", "\r"),
    "stray_cell": BASE_TABLE + "\n\n,,checked\n",
    "full_width_and_period": BASE_TABLE.replace("NORMAL", "\uff2eormal.").replace(",7", ",\uff17"),
    "names_among_paths": BASE_TABLE.replace("scans/b", "b"),
    "duplicate_row": BASE_TABLE + "./scans/a.png,normal,7\n",
}


@pytest.fixture
def load_manifest(write_images):
    table_path = write_images("scans/a.png", "scans/b.png", "scans/c.png") / "labels.csv"

    def load_manifest(text, encoding="utf-8", **columns):
        table_path.write_bytes(text.encode(encoding))
        return load_dataset(table_path, columns).manifest

    return load_manifest


@pytest.mark.parametrize("variant", TABLE_VARIANTS)
def test_table_variants_give_same_manifest(load_manifest, variant):
    rows = load_manifest(TABLE_VARIANTS[variant])[["image", "label", "patient"]].to_numpy().tolist()
    assert rows == [["a.png", 0, "1"], ["b.png", 1, "1"], ["c.png", 1, "2"]]


def test_error_lists_every_invalid_row(load_manifest):
    with pytest.raises(InputError) as error:
        load_manifest(BASE_TABLE + "\nscans/z.png,0,1\nscans/a.png,1,7\n,1,7\n")
    for expected in ("row 6: no file 'scans/z.png'", "row 7: scans/a.png is also in row 2", "row 8"):
        assert expected in str(error.value)


def test_unknown_label_raises(load_manifest):
    with pytest.raises(InputError, match="row 5: unknown label 'maybe'"):
        load_manifest(BASE_TABLE + "scans/c.png,maybe,1\n")


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16"])
def test_excel_text_encodings_are_decoded(load_manifest, encoding, delimiter):
    text = append_column("site", ["Zoé", "Œuvre €", "Müller"]).replace(",", delimiter).replace("\n", "\r\n")
    assert load_manifest(text, encoding)["other: site"].tolist() == ["Zoé", "Œuvre €", "Müller"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (BASE_TABLE.partition("\n")[2], "header row"),
        ("file,label\n", "no rows"),
        ("", "header row"),
        ("file,label\nscans/a.png,Normal,Pneumonia\n", "row 2 has 3 cells, but the header has 2"),
        (BASE_TABLE.replace(",12", ",1.23457E+15"), "row 4: .*scientific notation"),
        ("file,class,diagnosis\nscans/a.png,0,1\n", "'class' and 'diagnosis'"),
        ("file,label,split\nscans/a.png,0,eval\n", "unknown split 'eval'"),
        ("file,label,fold\nscans/a.png,0,0\nscans/b.png,1,test\n", "'fold'.*--column split=none"),
        ("file,label,fold\nscans/a.png,0,0\nscans/b.png,1,1\nscans/a.png,0,1\n", "row 4: .*another fold"),
        ("file,label,is_test\nscans/a.png,0,0\nscans/b.png,1,1\n", "'is_test'.*--column split=NAME"),
        ("file,label,use,set\nscans/a.png,0,test,train\n", "'use' and 'set'"),
        ("file,label,MRN,subject\nscans/a.png,0,1,1\nscans/b.png,1,1,2\n", "--column patient=NAME"),
        ('file,label,note\nscans/a.png,0,"see\nscans/b.png,1,\nscans/c.png,1,\n', "row 2: an unmatched quotation"),
        ('file,label,note\nscans/a.png,0,"see\nscans/b.png,1,5"\nscans/c.png,1,\n', "row 2: an unmatched quotation"),
    ],
)
def test_malformed_or_ambiguous_table_raises(load_manifest, text, message):
    with pytest.raises(InputError, match=message):
        load_manifest(text)


@pytest.mark.parametrize("missing_value", ["", "NA", "n/a", "-", "unknown", "#REF!", "Unknown^Unknown", "none"])
def test_missing_patient_ids_are_distinct_patients(load_manifest, missing_value):
    text = BASE_TABLE.replace(",007", f",{missing_value}").replace(",12", f",{missing_value}")
    assert load_manifest(text).patient.nunique() == 3


@pytest.mark.parametrize(
    "column_name", ["MRN", "patient_no", "Patient Name", "PatientID", "Subject #", "child", "pt. id"]
)
def test_patient_column_is_detected_by_name(load_manifest, column_name):
    assert load_manifest(BASE_TABLE.replace("patient_id", column_name)).patient.tolist() == ["1", "1", "2"]


@pytest.mark.parametrize("column_name", ["Patient Age", "Patient Sex", "id"])
def test_unrelated_column_is_not_patient_column(load_manifest, column_name):
    assert set(load_manifest(BASE_TABLE.replace("patient_id", column_name)).patient_source) == {""}


@pytest.mark.parametrize(
    ("column_name", "values", "overrides"),
    [
        ("Dataset_type", ["TRAIN", "TRAIN", "TEST"], {}),
        ("fold", ["train", "train", "test"], {}),
        ("usage", ["training", "Training", "hold-out"], {}),
        ("is_test", ["0", "0", "1"], {"split": "is_test"}),
        ("In train?", ["yes", "yes", "no"], {"split": "In train?"}),
    ],
)
def test_split_column_is_detected_by_values_or_override(load_manifest, column_name, values, overrides):
    manifest = load_manifest(append_column(column_name, values), **overrides)
    assert manifest.folder.tolist() == ["train", "train", "test"]


def test_overrides_assign_every_role(load_manifest):
    text = "scan,result,kid,fold\nscans/a.png,0,x,1\nscans/b.png,1,x,2\n"
    manifest = load_manifest(text, file="scan", label="result", patient="kid", split="none")
    assert manifest[["label", "patient", "folder"]].to_numpy().tolist() == [[0, "1", ""], [1, "1", ""]]


def test_override_with_missing_column_raises(load_manifest):
    with pytest.raises(InputError, match="no column 'child'"):
        load_manifest(BASE_TABLE, patient="child")


def test_split_and_patient_default_to_directory_names(load_manifest, write_images):
    write_images("train/patient01/x.png", "train/patient01/y.png", "test/patient02/x.png")
    manifest = load_manifest("path,label\ntrain/patient01/x.png,0\ntrain/patient01/y.png,0\ntest/patient02/x.png,1\n")
    assert manifest[["folder", "patient"]].to_numpy().tolist() == [["train", "1"], ["train", "1"], ["test", "2"]]


def test_file_name_with_two_matches_raises(load_manifest, write_images):
    write_images("older/a.png")
    with pytest.raises(InputError, match="matches 2 files"):
        load_manifest(TABLE_VARIANTS["file_names"])


@pytest.mark.parametrize("variant", ["base", "file_names", "spaces_and_case"])
def test_missing_file_does_not_match_same_name_in_other_directory(load_manifest, write_images, variant):
    root = write_images("other study/scans/c.png")
    (root / "scans/c.png").unlink()
    with pytest.raises(InputError, match="row 4: no file"):
        load_manifest(TABLE_VARIANTS[variant])


def test_absolute_paths_with_different_prefixes_raise(load_manifest):
    text = TABLE_VARIANTS["absolute_paths"].replace("me\\scans\\c", "me\\other study\\scans\\c")
    with pytest.raises(InputError, match="row 4: no file"):
        load_manifest(text)


@pytest.mark.parametrize(
    ("link", "target"), [("links/nested/labels.csv", "images/labels.csv"), ("links/nested", "images")]
)
def test_relative_paths_resolve_through_symlink(load_manifest, tmp_path, link, target):
    expected = load_manifest(BASE_TABLE.replace("scans/", "../images/scans/")).sha256.tolist()
    (tmp_path / link).parent.mkdir(parents=True)
    (tmp_path / link).symlink_to(tmp_path / target)
    assert load_dataset(tmp_path / "links/nested/labels.csv").manifest.sha256.tolist() == expected
