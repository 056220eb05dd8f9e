"""`pneumo predict`."""

import csv
import io
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import ExifTags, Image, ImageOps
from test_dicom import write_dicom
from test_images import GRADIENT_12_BIT, IMAGE_BY_FILE_NAME
from tqdm import tqdm

from pneumo_keras import predict
from pneumo_keras.bundles import image_files
from pneumo_keras.bundles.rejection_messages import REJECTION_MESSAGES
from pneumo_keras.cli import main
from pneumo_keras.data import read_image
from pneumo_keras.messages import InputError
from pneumo_keras.storage.backups import write_with_backup
from pneumo_keras.storage.generated_files import back_up_user_file

FIXTURES = Path(__file__).parent / "fixtures"
TINY_BUNDLE = FIXTURES / "0.5.1/bundle"
HEADER = "image,probability,prediction,note\n"


def test_command_does_not_import_slow_libraries(demo):
    script = (
        "import sys; from pneumo_keras.cli import main; main(sys.argv[1:]); "
        "print({'tensorflow', 'keras', 'pandas', 'jinja2'} & set(sys.modules))"
    )
    output = subprocess.check_output([sys.executable, "-c", script, "predict", demo.paths[0]], text=True)
    assert output.startswith(HEADER)
    assert output.endswith("set()\n")


def test_probability_does_not_depend_on_file_format(tmp_path):
    for name, image in IMAGE_BY_FILE_NAME.items():
        image.save(tmp_path / name)
    write_dicom(tmp_path / "IM1", 4095 - GRADIENT_12_BIT, "MONOCHROME1")
    table = predict(tmp_path, score_all=True)
    assert len(table) == len(IMAGE_BY_FILE_NAME) + 1
    assert np.ptp(table.probability) < 2e-3


def test_unreadable_files_are_reported_and_others_are_scored(demo, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(demo.paths[0], "=1+1.jpeg")
    Path("empty.png").touch()
    Path("partial.jpeg").write_bytes(demo.paths[0].read_bytes()[:900])
    Image.new("L", (64, 64), 90).save("uniform.png")
    Image.new("1", (10_000, 9000)).save("oversized.png")
    expected_reasons = {
        "empty.png": "not a JPEG",
        "partial.jpeg": "truncated",
        "uniform.png": "blank",
        "oversized.png": "80 million",
        "missing.png": "No such",
    }

    assert main(["predict", ".", "missing.png", "--model", str(TINY_BUNDLE), "--all", "--out", "out/table.csv"]) == 1

    rows = {row["image"]: row for row in csv.DictReader(Path("out/table.csv").read_text().splitlines())}
    expected_probability = predict(demo.paths[0], model=TINY_BUNDLE, score_all=True).probability[0]
    assert float(rows.pop("'=1+1.jpeg")["probability"]) == pytest.approx(expected_probability, abs=1e-6)
    assert rows.keys() == expected_reasons.keys()
    for name, reason in expected_reasons.items():
        assert reason in rows[name]["note"]
        assert rows[name]["probability"] == rows[name]["prediction"] == ""


def test_ood_image_is_scored_only_with_score_all(write_images, capsys):
    directory = write_images("noise.png")
    rejected = predict(directory).iloc[0]
    assert rejected[["probability", "prediction"]].isna().all()
    assert rejected.note.startswith("out of scope: ")

    scored = predict(directory, score_all=True).iloc[0]
    assert scored.notna().all()
    assert scored.note == rejected.note

    assert main(["predict", str(directory)]) == 0
    assert ",,,out of scope" in capsys.readouterr().out


def test_progress_bar_counts_all_files(demo, monkeypatch, capsys):
    monkeypatch.setattr(image_files, "FILES_PER_BATCH", 4)
    monkeypatch.setattr(image_files, "create_progress_bar", lambda _description, total, _unit: tqdm(total=total))
    table = predict(*demo.paths[:10], model=TINY_BUNDLE)
    assert table.image.tolist() == [str(path) for path in demo.paths[:10]]
    assert "10/10" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ([], "0 scored, 2 out of scope, 1 unreadable"),
        (["--all"], "2 scored, 2 out of scope (also scored, because of --all), 1 unreadable"),
    ],
)
def test_summary_counts_out_of_scope_images(write_images, capsys, options, expected):
    assert main(["predict", str(write_images("a.png", "b.png")), "missing.png", *options]) == 1
    assert expected in capsys.readouterr().err


def test_notes_do_not_advise_editing_the_image():
    for message in REJECTION_MESSAGES.values():
        assert not re.search(r"(?i)\b(rotate|turn|invert|crop|flip)\b", message)


@pytest.mark.slow
def test_shipped_model_rejects_second_hospital_and_names_next_step(real_data):
    labels = pd.read_csv(real_data / "rsna-pediatric/labels.csv").query("view == 'AP' and label == 'NORMAL'")
    table = predict(*(real_data / "rsna-pediatric" / name for name in labels.file), score_all=True)
    assert table.note.str.contains("another hospital.*pneumo evaluate.*pneumo train --from").mean() > 0.9
    assert table.prediction.mean() > 0.5  # as the model card states


@pytest.mark.parametrize("mode", ["L", "LA", "P", "RGB", "RGBA", "CMYK", "I;16", "F"])
def test_pil_image_equals_its_file(demo, tmp_path, mode):
    path = tmp_path / "image.tif"
    Image.fromarray(read_image(demo.paths[0])).convert(mode).save(path)
    with Image.open(path) as image:
        table = predict(path, image, model=TINY_BUNDLE, score_all=True)
    assert table.image.tolist() == [str(path), "image-1"]
    assert table.probability[1] == pytest.approx(table.probability[0], abs=1e-6)
    assert table.note[1] == table.note[0]


@pytest.mark.parametrize(
    ("dtype", "white_level"), [("uint8", 255), ("uint16", 4095), (">u2", 65535), ("int64", 255), ("float64", 1)]
)
@pytest.mark.parametrize("channel_count", [1, 3])
def test_array_equals_8_bit_file(demo, tmp_path, dtype, white_level, channel_count):
    pixels = np.asarray(ImageOps.autocontrast(Image.fromarray(read_image(demo.paths[0])), cutoff=2))
    Image.fromarray(pixels).save(tmp_path / "image.png")
    array = (np.stack([pixels] * channel_count, axis=-1) * (white_level / 255)).astype(dtype)
    table = predict(array, tmp_path / "image.png", model=TINY_BUNDLE, score_all=True)
    assert table.probability[0] == pytest.approx(table.probability[1], abs=2e-3)


def test_pil_image_is_oriented_by_exif_and_not_modified(demo):
    upright = Image.fromarray(read_image(demo.paths[0]))
    rotated = upright.transpose(Image.Transpose.ROTATE_90)
    rotated.getexif()[ExifTags.Base.Orientation] = 6
    original_bytes = rotated.tobytes()
    table = predict(upright, rotated, score_all=True)
    assert table.probability[1] == pytest.approx(table.probability[0], abs=1e-6)
    assert rotated.tobytes() == original_bytes


def test_in_memory_images_get_the_checks_of_files():
    colored = np.random.RandomState(0).randint(0, 256, (64, 64, 3), "uint8")
    notes = predict(colored, np.zeros((64, 64)), colored[:20, :20, 0]).note
    for note, expected in zip(notes, ["colored regions", "blank", "too small"], strict=True):
        assert expected in note


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ([], "at least one"),
        ([np.zeros((2, 64, 64))], r"not \(2, 64, 64\)"),
        ([np.zeros((1, 64, 64, 3))], "Unpack a batch"),
        ([np.zeros((0, 64))], r"not \(0, 64\)"),
        ([np.zeros((64, 64), complex)], "not complex128"),
        ([["a.png", "b.png"]], "not list"),
        ([None], "not NoneType"),
    ],
)
def test_invalid_image_argument_raises_input_error(arguments, expected):
    with pytest.raises(InputError, match=expected):
        predict(*arguments, model=TINY_BUNDLE)


def test_truncated_pil_image_raises_input_error(demo):
    with pytest.raises(InputError, match="Cannot decode image-0"):
        predict(Image.open(io.BytesIO(demo.paths[0].read_bytes()[:900])), model=TINY_BUNDLE)


def test_output_file_keeps_every_different_table(write_images, tmp_path, capsys):
    directory = write_images("a.png", "b.png")
    output_path = tmp_path / "out/table.csv"

    def write_table(name, *options):
        arguments = [str(directory / name), "--model", str(TINY_BUNDLE), "--all", "--out", str(output_path)]
        assert main(["predict", *arguments, *options]) == 0
        return output_path.read_text()

    first_table = write_table("a.png")
    assert write_table("a.png") == first_table
    second_table = write_table("b.png")
    edited_table = second_table.replace(",0.", ",0.0")
    output_path.write_text(edited_table)
    write_table("b.png")

    assert {path.name: path.read_text() for path in output_path.parent.iterdir()} == {
        "table.csv": second_table,
        "table.previous-1.csv": first_table,
        "table.previous-2.csv": edited_table,
    }
    assert "table.previous-2.csv" in capsys.readouterr().err


def test_concurrent_writes_keep_every_content(tmp_path):
    contents = {f"table {index}".encode() for index in range(8)}
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(partial(write_with_backup, tmp_path / "table.csv"), contents))
    assert sorted(path.read_bytes() for path in tmp_path.iterdir()) == sorted(contents)


@pytest.mark.parametrize("lock_content", ["", "12345\nanother-host\n"])
def test_files_of_a_killed_writer_do_not_block_the_next_write(tmp_path, lock_content):
    (tmp_path / ".table.csv.lock").write_text(lock_content)
    (tmp_path / ".draft-table.csv").write_text("truncated")
    write_with_backup(tmp_path / "table.csv", b"table")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"table.csv": b"table"}


def test_backup_does_not_replace_a_broken_symbolic_link(tmp_path):
    (tmp_path / "page.md").write_text("edited")
    (tmp_path / "page.yours-1.md").symlink_to("missing")
    back_up_user_file(tmp_path / "page.md")
    assert (tmp_path / "page.yours-2.md").read_text() == "edited"


@pytest.mark.parametrize("fixture_path", ["0.3.0/bundle/answers.csv", "0.5.1/predictions.csv"])
def test_output_of_previous_release_is_a_valid_output_file(tmp_path, write_images, fixture_path):
    output_path = shutil.copyfile(FIXTURES / fixture_path, tmp_path / "table.csv")
    assert main(["predict", str(write_images("a.png")), "--model", str(TINY_BUNDLE), "--out", str(output_path)]) == 0
    assert (tmp_path / "table.previous-1.csv").read_bytes() == (FIXTURES / fixture_path).read_bytes()


@pytest.mark.parametrize(
    "content", [b"image,label\na.png,1\n", b"image,probability,prediction,note,label\n", b"\xff\xfei\0", b"\nnotes"]
)
def test_unrelated_output_file_stops_the_command(tmp_path, write_images, capsys, content):
    path = tmp_path / "table.csv"
    path.write_bytes(content)
    assert main(["predict", str(write_images("a.png")), "--out", str(path)]) == 2
    assert "not an output of `pneumo predict`" in capsys.readouterr().err
    assert path.read_bytes() == content
