"""DICOM decoding, and the privacy of header values."""

import warnings
from unittest.mock import Mock

import gdcm
import imagecodecs
import numpy as np
import pydicom
import pytest
from pydicom.encaps import encapsulate
from pydicom.uid import DigitalXRayImageStorageForPresentation, RLELossless

from pneumo_keras.cli import main
from pneumo_keras.data import load_dataset, read_image
from pneumo_keras.data.images import try_read_files
from pneumo_keras.messages import InputError

GRADIENT = np.add.outer(np.arange(96), np.arange(161)).astype(np.uint8)  # from 0 to 255
GRADIENT_12_BIT = (GRADIENT / 255 * 4095).round().astype("uint16")
INVERTED_12_BIT = 4095 - GRADIENT_12_BIT
WINDOW = {"WindowCenter": 1512, "WindowWidth": 1024}
GRADIENT_IN_WINDOW = 1000 + GRADIENT_12_BIT // 4
LUT_12_TO_8_BIT = (np.arange(4096) / 4095 * 255).round()
PRIVATE_VALUE = "Zyxwv"


def write_dicom(path, values, photometric="MONOCHROME2", bits=12, compression=None, padding=None, **attributes):
    dataset = pydicom.Dataset()
    dataset.SOPClassUID = DigitalXRayImageStorageForPresentation
    dataset.set_pixel_data(values, photometric, bits)
    if padding is not None:
        dataset.add_new("PixelPaddingValue", "SS" if padding < 0 else "US", padding)
    if compression:
        dataset.compress(compression)
    with warnings.catch_warnings(action="ignore"):
        dataset.update({"PatientName": PRIVATE_VALUE, "PatientID": PRIVATE_VALUE} | attributes)
        path.parent.mkdir(parents=True, exist_ok=True)
        dataset.save_as(path, enforce_file_format=True)
    return path


def build_lut_sequence(first_input_value, bits, entries, encoding="<u2"):
    """Return a sequence of one lookup table. `encoding` is the value representation "US" or a NumPy dtype."""
    lut = pydicom.Dataset()
    lut.add_new("LUTDescriptor", "US", [len(entries), first_input_value, bits])
    if encoding == "US":
        lut.add_new("LUTData", "US", list(entries))
    else:
        lut.add_new("LUTData", "OW", np.asarray(entries, encoding).tobytes())
    return [lut]


# The stored values and `write_dicom` options of files that all display as GRADIENT.
ENCODINGS = {
    "12-bit": (GRADIENT_12_BIT, {}),
    "12-bit declared as 16-bit": (GRADIENT_12_BIT, {"bits": 16}),
    "8-bit": (GRADIENT, {"bits": 8}),
    "MONOCHROME1": (INVERTED_12_BIT, {"photometric": "MONOCHROME1"}),
    "window": (GRADIENT_IN_WINDOW, WINDOW),
    "two windows": (GRADIENT_IN_WINDOW, {"WindowCenter": [1512, 5], "WindowWidth": [1024, 9]}),
    "MONOCHROME1 with window": (2023 - GRADIENT_12_BIT // 4, {"photometric": "MONOCHROME1", **WINDOW}),
    "rescaled": (GRADIENT_12_BIT // 8, {"RescaleSlope": 2, "RescaleIntercept": 1000, **WINDOW}),
    "offset": (GRADIENT_12_BIT + 32768, {"bits": 16}),
    "MONOCHROME1 with offset": (INVERTED_12_BIT + 10000, {"bits": 16, "photometric": "MONOCHROME1"}),
    "signed": (GRADIENT_12_BIT.astype("int16") - 2048, {}),
    "VOI LUT with offset": (
        GRADIENT.astype("uint16") + 1000,
        {"VOILUTSequence": build_lut_sequence(1000, 16, range(0, 65536, 257), "US")},
    ),
    "VOI LUT from zero": (GRADIENT_12_BIT, {"VOILUTSequence": build_lut_sequence(0, 12, range(4096))}),
    "8-bit VOI LUT, padded": (GRADIENT_12_BIT, {"VOILUTSequence": build_lut_sequence(0, 8, LUT_12_TO_8_BIT)}),
    "8-bit VOI LUT, packed": (GRADIENT_12_BIT, {"VOILUTSequence": build_lut_sequence(0, 8, LUT_12_TO_8_BIT, "u1")}),
    "decreasing VOI LUT": (INVERTED_12_BIT, {"VOILUTSequence": build_lut_sequence(0, 12, range(4095, -1, -1))}),
    "modality LUT": (INVERTED_12_BIT, {"ModalityLUTSequence": build_lut_sequence(0, 16, range(4095, -1, -1))}),
    "empty VOI LUT": (GRADIENT_IN_WINDOW, {"VOILUTSequence": [pydicom.Dataset()], **WINDOW}),
    "empty rescale": (GRADIENT_IN_WINDOW, {"RescaleSlope": None, "RescaleIntercept": None, **WINDOW}),
    "empty VOI function": (GRADIENT_IN_WINDOW, {"VOILUTFunction": "", **WINDOW}),
    "empty window": (GRADIENT_12_BIT, {"WindowCenter": None, "WindowWidth": None}),
    "negative slope": (1023 - GRADIENT_12_BIT // 4, {"RescaleSlope": -1, "RescaleIntercept": 2023, **WINDOW}),
    "negative slope without window": (INVERTED_12_BIT, {"RescaleSlope": -1, "RescaleIntercept": 0}),
    "MONOCHROME1 with INVERSE": (INVERTED_12_BIT, {"photometric": "MONOCHROME1", "PresentationLUTShape": "INVERSE"}),
    "negative padding": (
        np.pad(GRADIENT_12_BIT.astype("int16"), 9, constant_values=-32000),
        {"bits": 16, "padding": -32000},
    ),
    "white padding": (np.pad(GRADIENT_12_BIT, 9, constant_values=65535), {"bits": 16, "padding": 65535}),
    "RGB": (np.dstack([GRADIENT] * 3), {"photometric": "RGB", "bits": 8}),
    "run-length": (GRADIENT_12_BIT, {"compression": RLELossless}),
}


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_equivalent_encodings_decode_to_the_same_pixels(tmp_path, encoding):
    values, options = ENCODINGS[encoding]
    path = write_dicom(tmp_path / "IM1", values, **options)
    np.testing.assert_allclose(read_image(path), GRADIENT.astype(int), atol=1)


@pytest.mark.parametrize("syntax", ["JPEGLosslessProcess14_1", "JPEGLSLossless", "JPEG2000Lossless"])
def test_compressed_transfer_syntax_decodes_losslessly(tmp_path, syntax):
    reader = gdcm.ImageReader()
    reader.SetFileName(str(write_dicom(tmp_path / "uncompressed", GRADIENT_12_BIT)))
    assert reader.Read()
    transcoder = gdcm.ImageChangeTransferSyntax()
    transcoder.SetTransferSyntax(gdcm.TransferSyntax(getattr(gdcm.TransferSyntax, syntax)))
    transcoder.SetInput(reader.GetImage())
    assert transcoder.Change()
    writer = gdcm.ImageWriter()
    writer.SetFileName(str(tmp_path / "compressed"))
    writer.SetFile(reader.GetFile())
    writer.SetImage(transcoder.GetOutput())
    assert writer.Write()
    assert pydicom.dcmread(tmp_path / "compressed").file_meta.TransferSyntaxUID.is_compressed
    np.testing.assert_array_equal(read_image(tmp_path / "compressed"), GRADIENT)


def test_high_throughput_jpeg_2000_decodes_losslessly(tmp_path):
    dataset = pydicom.dcmread(write_dicom(tmp_path / "IM1", GRADIENT_12_BIT, bits=16))
    dataset.PixelData = encapsulate([bytes(imagecodecs.htj2k_encode(GRADIENT_12_BIT, reversible=True))])
    dataset["PixelData"].VR = "OB"
    dataset.file_meta.TransferSyntaxUID = pydicom.uid.HTJ2KLossless
    dataset.save_as(tmp_path / "IM1")
    np.testing.assert_array_equal(read_image(tmp_path / "IM1"), GRADIENT)


@pytest.mark.parametrize(("photometric", "lut_shape"), [("MONOCHROME2", "INVERSE"), ("MONOCHROME1", "IDENTITY")])
def test_contradictory_polarity_is_rejected(tmp_path, photometric, lut_shape):
    path = write_dicom(tmp_path / "IM1", GRADIENT_12_BIT, photometric, PresentationLUTShape=lut_shape)
    with pytest.raises(ValueError, match="PresentationLUTShape contradicts"):
        read_image(path)


@pytest.mark.parametrize("first_bytes", [b"DICM", b"\x02\0\0\0UL", b"\x08\0\x16\0UI"])
def test_file_without_preamble_is_rejected_and_not_skipped(tmp_path, first_bytes):
    content = write_dicom(tmp_path / "NORMAL/IM1", GRADIENT_12_BIT).read_bytes()
    write_dicom(tmp_path / "PNEUMONIA/IM2", GRADIENT_12_BIT)
    (tmp_path / "NORMAL/IM3").write_bytes(content[content.index(first_bytes) :])
    with pytest.raises(InputError, match="IM3: a DICOM file without the 128-byte preamble"):
        load_dataset(tmp_path)


@pytest.mark.parametrize(
    ("syntax", "cause"),
    [(pydicom.uid.JPEGExtended12Bit, "12-bit JPEG"), (pydicom.uid.MPEG2MPML, "MPEG2"), (RLELossless, "pixel data")],
)
def test_undecodable_pixel_data_error_names_the_cause(tmp_path, syntax, cause):
    dataset = pydicom.dcmread(write_dicom(tmp_path / "IM1", GRADIENT_12_BIT))
    dataset.PixelData = encapsulate([bytes(imagecodecs.jpeg8_encode(GRADIENT_12_BIT, bitspersample=12))])
    dataset["PixelData"].VR = "OB"
    dataset.file_meta.TransferSyntaxUID = syntax
    dataset.save_as(tmp_path / "IM1")
    with pytest.raises(ValueError, match=cause):
        read_image(tmp_path / "IM1")


def test_lack_of_memory_is_not_reported_as_corruption(tmp_path, monkeypatch):
    monkeypatch.setattr(pydicom.pixels, "pixel_array", Mock(side_effect=MemoryError))
    [error] = try_read_files(read_image, [write_dicom(tmp_path / "IM1", GRADIENT_12_BIT)])
    assert "not enough memory" in str(error)


@pytest.mark.parametrize("sop_class", ["BasicTextSRStorage", "GrayscaleSoftcopyPresentationStateStorage"])
def test_file_without_pixel_data_is_skipped_with_a_warning(tmp_path, capsys, sop_class):
    write_dicom(tmp_path / "NORMAL/IM1", GRADIENT_12_BIT)
    write_dicom(tmp_path / "PNEUMONIA/IM2", GRADIENT_12_BIT // 2)
    document = pydicom.Dataset()
    document.SOPClassUID = getattr(pydicom.uid, sop_class)
    document.SOPInstanceUID = "1.2.3"
    document.save_as(tmp_path / "NORMAL/SR1.dcm", implicit_vr=True, enforce_file_format=True)
    assert len(load_dataset(tmp_path)) == 2
    assert "SR1.dcm" in capsys.readouterr().err
    assert main(["predict", str(tmp_path)]) == 0


@pytest.mark.parametrize(
    ("patient_ids", "expected_count"), [("K1 K1 K2 k2", 2), ("ANONYMOUS Anonymous anon ANON", None), ("7 7 7 7", None)]
)
def test_patient_id_is_read_from_the_header_unless_anonymized(tmp_path, patient_ids, expected_count):
    for index, patient_id in enumerate(patient_ids.split()):
        write_dicom(tmp_path / f"{index % 2}/IM{index}", GRADIENT_12_BIT + index, bits=16, PatientID=patient_id)
    dataset = load_dataset(tmp_path)
    assert dataset.count_patients(dataset.manifest) == expected_count
    assert dataset.manifest.patient.str.isdigit().all()


def test_file_with_only_a_name_joins_the_patient_with_that_name(tmp_path):
    for index, (patient_id, name) in enumerate([("K1", "Doe^Jo"), ("", "Doe^Jo"), ("K2", "Roe^Al")]):
        path = tmp_path / f"{index % 2}/IM{index}"
        write_dicom(path, GRADIENT_12_BIT + index, bits=16, PatientID=patient_id, PatientName=name)
    patients = load_dataset(tmp_path).manifest.set_index("image").patient
    assert patients["IM0"] == patients["IM1"] != patients["IM2"]


@pytest.mark.slow
def test_real_monochrome1_radiograph_has_bright_bones(real_data):
    image = read_image(real_data / "dicom/RG1_J2KI.dcm", 100)
    spine = image[30:70, 47:53]
    lung = image[25:45, 25:35]
    assert spine.mean() > lung.mean() + 30


def test_load_dataset_detects_dicom_files_without_a_suffix(tmp_path):
    write_dicom(tmp_path / "NORMAL/IM1", GRADIENT_12_BIT)
    write_dicom(tmp_path / "PNEUMONIA/1.2.840.10008", GRADIENT_12_BIT // 2)
    (tmp_path / "NORMAL/notes").write_text("not an image")
    assert load_dataset(tmp_path).manifest.width.tolist() == [161, 161]


def test_predict_output_contains_no_header_value(tmp_path, capfd):
    write_dicom(tmp_path / "in/decodable", GRADIENT_12_BIT, StudyInstanceUID=PRIVATE_VALUE)
    write_dicom(tmp_path / "in/invalid-function", GRADIENT_12_BIT, VOILUTFunction=PRIVATE_VALUE, **WINDOW)
    write_dicom(tmp_path / "in/too-large", GRADIENT_12_BIT, Rows=60_000, Columns=60_000)
    write_dicom(tmp_path / "in/multi-frame", np.stack([GRADIENT_12_BIT] * 2))
    assert main(["predict", str(tmp_path / "in"), "--all"]) == 1
    output = "".join(capfd.readouterr())
    assert PRIVATE_VALUE.lower() not in output.lower()
    for expected_text in ("1 scored", "DICOM file that is corrupt", "million pixels", "2 frames"):
        assert expected_text in output
