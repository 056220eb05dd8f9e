"""The `heatmaps` option of `predict`. Unlike inference, it needs gradients and therefore Keras."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

from pneumo_keras.bundles.bundle import Bundle
from pneumo_keras.bundles.overlays import assign_overlay_paths, draw_overlay, write_overlay
from pneumo_keras.bundles.preprocessing import PreprocessedImage, stack_pixels
from pneumo_keras.commands.predict_output import Prediction
from pneumo_keras.messages import format_items
from pneumo_keras.training.grad_cam import create_grad_cam

logger = logging.getLogger(__name__)


class Explainer:
    """Compute a Grad-CAM heat map and its overlay for each scored row.

    Args:
        bundle: The bundle that scores the rows.
        output_directory: Where to write the overlays. None stores them in the rows instead.
        image_names: The file name of each row's image.
    """

    def __init__(self, bundle: Bundle, output_directory: Path | None, image_names: Sequence[str]) -> None:
        self._threshold = bundle.threshold
        self._compute_heat_maps = create_grad_cam(bundle.load_keras_model())
        self._overlay_paths = assign_overlay_paths(image_names, output_directory) if output_directory else None
        self._backup_paths: list[Path] = []

    def explain_batch(self, images_by_index: Mapping[int, PreprocessedImage], rows: Sequence[Prediction]) -> None:
        """Explain the scored rows at the indices of `images_by_index`."""
        scored_images = {index: image for index, image in images_by_index.items() if rows[index].scored}
        if not scored_images:
            return
        heat_maps = self._compute_heat_maps(stack_pixels(list(scored_images.values())))
        for (index, image), heat_map in zip(scored_images.items(), heat_maps, strict=True):
            row = rows[index]
            class_name = "pneumonia" if row.prediction else "normal"
            caption = f"Probability {row.probability:.3f}, threshold {self._threshold:.3f}: predicted {class_name}."
            overlay = draw_overlay(image.pixels, heat_map, caption, rejection=row.note)
            if self._overlay_paths is None:
                row.heatmap = heat_map
                row.box = image.content_box
                row.overlay = overlay
            elif backup_path := write_overlay(overlay, self._overlay_paths[index]):
                self._backup_paths.append(backup_path)

    def log_warnings(self, rows: Sequence[Prediction]) -> None:
        """Report the rows that got no heat map, and the earlier overlays that were renamed."""
        unscored_rows = [row for row in rows if not row.scored]
        if unscored_rows:
            message = f"no heat map for {len(unscored_rows):,} of {len(rows):,} image(s), which were not scored."
            if any(row.rejected for row in unscored_rows):
                message += " To include those that are out of scope, pass --all (score_all=True in Python)."
            logger.warning(message)
        if self._backup_paths:
            backups = format_items(map(str, self._backup_paths))
            logger.warning(
                f"{len(self._backup_paths):,} earlier overlay(s) differ from the new ones, and are now:{backups}"
            )
