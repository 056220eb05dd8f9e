"""The `heatmaps` option of `predict`."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps

from pneumo_keras import predict
from pneumo_keras.bundles.overlays import MARGIN, OVERLAY_SIZE, draw_overlay

TINY_BUNDLE = Path(__file__).parent / "fixtures/0.5.1/bundle"


def write_overlays(images, output_directory):
    return predict(images, model=TINY_BUNDLE, score_all=True, heatmaps=output_directory)


def test_overlays_overwrite_neither_each_other_nor_user_files(write_images, tmp_path):
    image_directory = write_images("a/x.png", "b/x.png")
    user_file = tmp_path / "overlays/x.png.heatmap.png"
    user_file.parent.mkdir()
    Image.new("RGB", (448, 448)).save(user_file)
    original_bytes = user_file.read_bytes()

    write_overlays(image_directory, user_file.parent)
    write_overlays(image_directory, user_file.parent)

    assert user_file.read_bytes() == original_bytes
    contents = [path.read_bytes() for path in user_file.parent.iterdir()]
    assert len(contents) == len(set(contents)) == 3


def test_overlay_of_another_image_is_kept(write_images, tmp_path, capsys):
    directory = write_images("monday/x.png", "tuesday/x.png")
    write_overlays(directory / "monday", tmp_path / "overlays")
    first_bytes = (tmp_path / "overlays/x.png.heatmap.png").read_bytes()
    write_overlays(directory / "tuesday", tmp_path / "overlays")
    assert (tmp_path / "overlays/x.png.heatmap.previous-1.png").read_bytes() == first_bytes
    assert "x.png.heatmap.previous-1.png" in capsys.readouterr().err


def test_rejected_images_get_a_warning_and_no_directory(write_images, tmp_path, capsys):
    predict(write_images("a.png", "b.png"), model=TINY_BUNDLE, heatmaps=tmp_path / "overlays")
    assert not (tmp_path / "overlays").exists()
    warning = capsys.readouterr().err
    assert "no heat map for 2 of 2" in warning
    assert "--all" in warning


def test_returned_heat_maps_match_written_overlays(tmp_path):
    noise = Image.fromarray(np.random.RandomState(0).randint(0, 256, (40, 60), "uint8"))
    padded = ImageOps.expand(noise, (10, 0, 30, 10))
    table = predict(padded, np.zeros((40, 40)), model=TINY_BUNDLE, score_all=True, heatmaps=True)
    write_overlays(padded, tmp_path)

    row = table.iloc[0]
    assert row.heatmap.ndim == 2
    assert row.box == pytest.approx((0.1, 0, 0.7, 0.8))
    assert table.loc[1, ["heatmap", "box", "overlay"]].tolist() == [None] * 3
    with Image.open(tmp_path / "image-0.heatmap.png") as written:
        assert written.tobytes() == row.overlay.tobytes()
        assert written.info["Description"].startswith(f"Probability {row.probability:.3f}")
        assert row.note.startswith("out of scope")
        assert written.info["Description"].endswith(row.note)


def test_overlay_shows_color_bar_caption_and_rejection():
    def draw_legend(caption="Probability 0.900", rejection="", limit=1):
        overlay = draw_overlay(np.zeros((16, 16)), np.full((2, 2), limit), caption, rejection)
        return np.asarray(overlay)[OVERLAY_SIZE:]

    legend = draw_legend()
    assert legend[MARGIN, MARGIN].argmax() == 2  # blue
    assert legend[MARGIN, -MARGIN - 1].argmax() == 0  # red
    for changed in (draw_legend(caption="Probability 0.100"), draw_legend(rejection="too small"), draw_legend(limit=2)):
        assert not np.array_equal(changed, legend)
