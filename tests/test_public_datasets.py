"""Small synthetic datasets with the layouts of public chest X-ray datasets."""

import numpy as np
import pandas as pd
import pytest

from pneumo_keras import evaluate
from pneumo_keras.data import load_dataset, read_image
from pneumo_keras.messages import InputError

NIH = "Image Index,Finding Labels,Patient ID\na.png,No Finding,1\nb.png,Mass|Pneumonia,1\nc.png,Effusion|Mass,2\n"
CHEXPERT = "Path,Sex,No Finding,Edema,Pneumonia\n" + "".join(
    f"CheXpert-v1.0/train/patient0000{index}/study1/view1.png,Male,{cells}\n"
    for index, cells in enumerate(["1.0,,", ",,1.0", ",,-1.0", ",1.0,", ",1.0,0.0"])
)
VINDR = "image_id,rad_ID,No finding,Bronchitis,Pneumonia\na,R1,1,0,0\nb,R1,0,1,1\nc,R1,0,1,0\n"
RSNA = "patientId,x,y,width,height,Target\na,,,,,0\nb,1,2,3,4,1\nb,5,6,7,8,1\nc,,,,,0\n"
CORONAHACK = (
    ",X_ray_image_name,Label,Dataset_type,Label_1_Virus_category\n0,a.png,Normal,TRAIN,\n1,b.png,Pnemonia,TEST,Virus\n"
)
COVID_CHESTXRAY = (
    "patientid,finding,folder,filename\n"
    "1,No Finding,all,a.png\n2,Pneumonia/Viral/COVID-19,all,b.png\n3,Tuberculosis,all,c.png\n4,todo,all,d.png\n"
)
PADCHEST = "ImageID,PatientID,Labels\n" + "".join(
    f'{name}.png,{name},"{findings}"\n'
    for name, findings in {"a": ["normal"], "b": ["nodule", " pneumonia"], "c": ["nodule"], "d": ["exclude"]}.items()
)


@pytest.fixture
def write_table(write_images):
    chexpert_paths = [f"train/patient0000{index}/study1/view1.png" for index in range(5)]
    table_path = write_images("all/a.png", "all/b.png", "all/c.png", *chexpert_paths) / "labels.csv"

    def write_table(text):
        table_path.write_text(text)
        return table_path

    return write_table


@pytest.mark.parametrize(
    ("text", "options", "expected_labels", "excluded_count"),
    [
        (NIH, {"positive": "pneumonia"}, [0, 1], 1),
        (NIH, {"positive": "Pneumonia", "negative": "others"}, [0, 1, 0], 0),
        (NIH, {"positive": ["Pneumonia"], "negative": ["Mass"]}, [0, 1], 1),  # the excluded row also has an effusion
        (CHEXPERT, {"positive": 1}, [0, 1], 3),
        (CHEXPERT, {"positive": [1, -1], "negative": ["other finding"]}, [0, 1, 1, 0], 1),
        (CHEXPERT, {"positive": "1.0", "negative": ["blank", -1]}, [0, 1, 0, 0], 1),
        (COVID_CHESTXRAY, {"positive": "Pneumonia", "negative": "others"}, [0, 1, 0], 1),
        (PADCHEST, {"positive": "pneumonia", "negative": "others"}, [0, 1, 0], 1),
        (VINDR, {"positive": 1}, [0, 1], 1),
        (RSNA, {"positive": 0}, [1, 0, 1], 0),
    ],
)
def test_positive_and_negative_options_select_labels(write_table, text, options, expected_labels, excluded_count):
    dataset = load_dataset(write_table(text), **options)
    assert dataset.manifest.sort_values("path").label.tolist() == expected_labels
    assert dataset.label_selection.endswith(f"Rows left out: {excluded_count}")


@pytest.mark.parametrize(("text", "expected_labels"), [(RSNA, [0, 1, 0]), (CORONAHACK, [0, 1])])
def test_binary_labels_need_no_options(write_table, text, expected_labels):
    dataset = load_dataset(write_table(text))
    assert dataset.manifest.sort_values("path").label.tolist() == expected_labels
    assert dataset.label_selection == ""


@pytest.mark.parametrize(
    ("text", "listed_value"), [(NIH, "'mass' in 2"), (CHEXPERT, "'-1' in 1"), (VINDR, "'other finding'")]
)
def test_ambiguous_labels_require_valid_positive_option(write_table, text, listed_value):
    with pytest.raises(InputError, match=f"(?s){listed_value}.*--positive VALUE"):
        load_dataset(write_table(text))
    with pytest.raises(InputError, match=f"(?s)no value 'pneumona'.*{listed_value}"):
        load_dataset(write_table(text), positive="Pneumona")


def test_patients_and_splits_are_detected(write_table):
    assert load_dataset(write_table(RSNA)).has_patient_id.all()
    assert load_dataset(write_table(CORONAHACK)).manifest.folder.tolist() == ["train", "test"]
    assert set(load_dataset(write_table(CHEXPERT), positive=1).manifest.patient_source) == {"folder names"}


def test_evaluation_page_includes_label_selection(write_table, tmp_path):
    evaluation = evaluate(write_table(NIH), positive="Pneumonia", out=tmp_path / "out")
    page = (evaluation.directory / "report.html").read_text()
    assert "Counted as pneumonia: 'pneumonia'. As normal: 'no finding'. Rows left out: 1" in page


def test_workbook_with_images_option_matches_csv(write_table, tmp_path):
    csv_path = write_table(RSNA)
    workbook_path = tmp_path / "labels.xlsx"
    with pd.ExcelWriter(workbook_path) as writer:
        pd.DataFrame({"About": ["Ward 3"]}).to_excel(writer, sheet_name="Notes")
        pd.read_csv(csv_path).to_excel(writer, sheet_name="Images", startrow=2, startcol=1, index=False)
    dataset = load_dataset(workbook_path, images=csv_path.parent / "all")
    assert dataset.fingerprint == load_dataset(csv_path).fingerprint


def test_invalid_workbook_raises(tmp_path):
    (tmp_path / "labels.xlsx").write_text("plain text")
    with pytest.raises(InputError, match="as a workbook"):
        load_dataset(tmp_path / "labels.xlsx")


def write_medmnist(path, labels):
    images = np.random.RandomState(0).randint(0, 256, (4, 28, 28), "uint8")
    labels = np.reshape(labels, (4, 1))
    np.savez_compressed(
        path, train_images=images[:2], train_labels=labels[:2], test_images=images[2:], test_labels=labels[2:]
    )
    return images


def test_medmnist_arrays_are_extracted_with_labels_and_splits(tmp_path):
    images = write_medmnist(tmp_path / "pneumoniamnist.npz", labels=[1, 0, 0, 1])
    dataset = load_dataset(tmp_path / "pneumoniamnist.npz")
    assert dataset.manifest.image.tolist() == ["test_0.png", "train_1.png", "test_1.png", "train_0.png"]
    assert dataset.manifest.label.tolist() == [0, 0, 1, 1]
    assert dataset.has_official_split
    np.testing.assert_array_equal([read_image(path) for path in dataset.paths], images[[2, 1, 3, 0]])


def test_medmnist_with_non_binary_labels_raises(tmp_path):
    write_medmnist(tmp_path / "multiclass.npz", labels=[1, 0, 1, 2])
    with pytest.raises(InputError, match="one label of 0 or 1"):
        load_dataset(tmp_path / "multiclass.npz")
