"""Publishing an output preserves the user's files and every output with other input fingerprints."""

import json
import random
import shutil
from pathlib import Path

import pytest

from pneumo_keras import evaluate
from pneumo_keras.bundles.bundle import Bundle
from pneumo_keras.messages import InputError
from pneumo_keras.storage.generated_files import write_page
from pneumo_keras.storage.output_directory import (
    create_staging_directory,
    list_output_directories,
    publish_output,
    validate_output_directory,
)
from pneumo_keras.storage.output_metadata import BUNDLE, EVALUATION, REPORT, RUN_TYPES, read_metadata, write_metadata

parametrize_output_format = pytest.mark.parametrize(
    "output_format", [REPORT, BUNDLE, EVALUATION], ids=lambda output_format: output_format.metadata_file
)


def read_file_contents(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def publish_mock_output(directory, output_format, run_type, input_id, file_names=("table.csv", "figures/plot.png")):
    """Publish an output in which each file contains the text `RUN_TYPE INPUT_ID`, and return its directory."""
    fingerprint = f"{run_type} {input_id}"
    with create_staging_directory(directory) as staging_directory:
        for name in file_names:
            (staging_directory / name).parent.mkdir(exist_ok=True)
            (staging_directory / name).write_text(fingerprint)
        metadata = dict.fromkeys(output_format.required_keys, 1) | {"kind": run_type, "work": {"input": fingerprint}}
        write_metadata(staging_directory, output_format, metadata)
        return publish_output(staging_directory, directory, output_format)


def read_published_tables(directory, output_format):
    return [(path / "table.csv").read_text() for path in list_output_directories(directory, output_format)]


@parametrize_output_format
@pytest.mark.parametrize("seed", range(5))
def test_publish_keeps_one_output_per_fingerprint_and_highest_priority_first(tmp_path, output_format, seed):
    rng = random.Random(seed)
    directory = tmp_path / "study"
    runs = [(rng.choice(["full", "edited", "demo"]), rng.randrange(3)) for _ in range(12)]
    for run_type, input_id in runs:
        destination = publish_mock_output(directory, output_format, run_type, input_id)
        assert (destination / "table.csv").read_text() == f"{run_type} {input_id}"

    tables = read_published_tables(directory, output_format)
    assert sorted(tables) == sorted({f"{run_type} {input_id}" for run_type, input_id in runs})
    expected_run_type, expected_input_id = min(reversed(runs), key=lambda run: RUN_TYPES.index(run[0]))
    assert tables[0] == f"{expected_run_type} {expected_input_id}"


@parametrize_output_format
def test_publish_preserves_user_created_and_modified_files(tmp_path, output_format):
    directory = tmp_path / "study"
    publish_mock_output(directory, output_format, "full", 0, ["table.csv", "figures/plot.png", "stale.csv", "old.csv"])
    user_files = ["notes.txt", "figures/user.png", "table.csv", "old.csv", "new.csv"]
    for name in user_files:
        (directory / name).write_text(f"user {name}")
    publish_mock_output(directory, output_format, "full", 0, ["table.csv", "figures/plot.png", "new.csv"])

    assert {f"user {name}".encode() for name in user_files} <= set(read_file_contents(directory).values())
    assert (directory / "table.csv").read_text() == "full 0"
    assert (directory / "table.yours-1.csv").read_text() == "user table.csv"
    assert not (directory / "stale.csv").exists()


@parametrize_output_format
def test_validate_rejects_user_file_with_metadata_file_name(tmp_path, output_format):
    (tmp_path / output_format.metadata_file).write_text('{"format": 1, "unrelated": true}')
    with pytest.raises(InputError, match="is not a"):
        validate_output_directory(tmp_path, output_format)


def test_validate_completes_interrupted_installation(tmp_path, monkeypatch):
    directory = publish_mock_output(tmp_path / "study", REPORT, "full", 0)
    original_replace = Path.replace

    def interrupt_table_rename(path, target):
        if target == directory / "table.csv":
            raise KeyboardInterrupt
        return original_replace(path, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", interrupt_table_rename)
        publish_mock_output(directory, REPORT, "full", 1)
    validate_output_directory(directory, REPORT)
    assert read_published_tables(directory, REPORT) == ["full 1", "full 0"]
    assert sorted(path.name for path in directory.iterdir()) == ["figures", "provenance.json", "table.csv"]


def test_write_page_skips_user_created_file(tmp_path):
    path = tmp_path / "index.html"
    path.write_text("user text")
    write_page(path, "generated text")
    assert read_file_contents(tmp_path) == {path: b"user text"}


def test_write_page_backs_up_only_modified_page(tmp_path):
    path = tmp_path / "README.md"
    write_page(path, "first\n")
    write_page(path, "second\n")
    modified_text = path.read_text() + "user text"
    path.write_text(modified_text)
    write_page(path, "third\n")
    assert sorted(child.name for child in tmp_path.iterdir()) == ["README.md", "README.yours-1.md"]
    assert path.read_text().startswith("third\n")
    assert (tmp_path / "README.yours-1.md").read_text() == modified_text


def test_write_page_replaces_format_1_scoreboard(tmp_path):
    path = tmp_path / "README.md"
    path.write_text("# Scoreboard\n\nFor research and teaching, not for diagnosis.\n\n## Results\n")
    write_page(path, "generated text\n")
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_text().startswith("generated text\n")


def test_publish_archives_format_1_bundle(tmp_path):
    directory = shutil.copytree(Path(__file__).parent / "fixtures/0.3.0/bundle", tmp_path / "model")
    for run_type in ("demo", "full"):
        assert publish_mock_output(directory, BUNDLE, run_type, 0) == directory
        assert Bundle(directory / "demo").name == "tiny"


@pytest.mark.slow
def test_demo_evaluation_does_not_replace_full_evaluation(write_images, tmp_path):
    root = write_images("NORMAL/a.png", "PNEUMONIA/b.png")
    output_directory = tmp_path / "out"
    for _ in range(2):
        assert evaluate(root, out=output_directory).directory == output_directory
    assert evaluate("demo", out=output_directory).directory == output_directory / "demo"
    directories = list_output_directories(output_directory, EVALUATION)
    assert [read_metadata(directory, EVALUATION)["images"] for directory in directories] == [2, 332]


def test_evaluate_archives_evaluation_of_release_0_3_0(write_images, tmp_path):
    output_directory = tmp_path / "out"
    output_directory.mkdir()
    legacy_metadata = {"format": 1, "intervals": {}, "in_training": 0, "notes": []}
    (output_directory / "metrics.json").write_text(json.dumps(legacy_metadata))
    (output_directory / "report.html").write_text("legacy page")
    evaluate(write_images("NORMAL/a.png", "PNEUMONIA/b.png"), out=output_directory)
    assert (output_directory / "full/report.html").read_text() == "legacy page"
