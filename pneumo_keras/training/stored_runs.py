"""`load_run`: open a run by its id, without the job that trained it."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import keras
import numpy as np
import pandas as pd

from pneumo_keras.data import Dataset, Split, load_dataset, make_split
from pneumo_keras.messages import InputError
from pneumo_keras.training.inference import predict_rows
from pneumo_keras.training.run_store import find_run_directory
from pneumo_keras.training.runs import Run

MATCHED_COLUMNS = ["image", "sha256", "label"]
VERIFIED_IMAGE_COUNT = 64  # per subset


def load_run(
    run_id: str,
    *,
    data: str | Path | Dataset | None = None,
    columns: Mapping[str, Any] | None = None,
    name: str | None = None,
    split: str | None = None,
    seed: int | None = None,
    threshold: float | None = None,
    custom_objects: Mapping[str, Any] | None = None,
    safe_mode: bool = True,
) -> Run:
    """Open a finished run in the cache.

    The model and the history of any run need nothing else. Runs of release 0.5.1 and earlier did not store their
    images' names, so their predictions and their export need `data`, and `split` and `seed` unless the defaults apply.

    Args:
        run_id: An id from `pneumo runs`, or a unique prefix of at least six characters.
        data: The run's images, if they have moved or the run did not store their path.
        columns: The options for reading `data`, if it is a label table.
        name: The model's name. Default: the stored one, or "model".
        split: The name of the split. Default: the stored one, or the dataset's main split.
        seed: The seed. Default: the stored one, or 0.
        threshold: The decision threshold. Default: the stored one, or 0.5.
        custom_objects: The model's custom layers by class name, as for `keras.saving.load_model`.
        safe_mode: False allows the Python code in a `Lambda` layer to be loaded, as in Keras.

    Returns:
        The run. Its model and images are read on first access.

    Raises:
        InputError: If `run_id` does not match exactly one run, if `split` or `seed` differs from the stored value, or
            if `threshold` is not between 0 and 1.
    """
    run = StoredRun(find_run_directory(run_id))
    for option, value in {"split": split, "seed": seed}.items():
        if value is not None and run.metadata.get(option, value) != value:
            raise InputError(f"Run {run.id} has {option}={run.metadata[option]}, not {value}.")
    if threshold is not None and not 0 < threshold < 1:
        raise InputError(f"threshold must be between 0 and 1, not {threshold}.")
    options = {"model": name, "split": split, "seed": seed, "threshold": threshold}
    run.metadata.update({option: value for option, value in options.items() if value is not None})
    if data is not None:
        run.metadata["load_arguments"] = {"data": data, "columns": columns}
    run.load_options = {"custom_objects": custom_objects, "safe_mode": safe_mode}
    return run


class StoredRun(Run):
    """A run that is described by its `run.json`. Its images are read when they are first needed."""

    load_options: dict[str, Any]  # for `keras.saving.load_model`

    @property
    def identity(self) -> dict[str, Any]:
        """The stored or provided `model`, `split` and `seed`, or their defaults."""
        split_name = self.metadata.get("split")
        if split_name is None and self.metadata.get("load_arguments"):
            split_name = self.dataset.main_split
        return {"model": self.metadata.get("model", "model"), "split": split_name, "seed": self.metadata.get("seed", 0)}

    @property
    def threshold(self) -> float:
        """The stored or provided threshold, or 0.5."""
        return self.metadata.get("threshold", 0.5)

    def load_model(self) -> keras.Model:
        """Deserialize the saved model."""
        try:
            return keras.saving.load_model(self.directory / "model.keras", compile=False, **self.load_options)
        except (TypeError, ValueError) as error:
            raise InputError(
                f"The model of run {self.id} has custom code that Keras cannot load by itself. Pass custom_objects "
                "or, for a Lambda layer, safe_mode=False to load_run. `pneumo export STUDY` needs neither."
            ) from error

    @cached_property
    def dataset(self) -> Dataset:
        """The dataset at the stored or provided path."""
        arguments = self.metadata.get("load_arguments")
        if not arguments:
            raise InputError(f"Run {self.id} did not store the path of its images. Pass --data, --split and --seed.")
        if isinstance(arguments["data"], Dataset):
            return arguments["data"].with_resize(self.resize)
        if arguments["data"] != "demo" and not Path(arguments["data"]).expanduser().exists():
            raise InputError(f"The images of run {self.id} are not at {arguments['data']}. Pass their path as --data.")
        return load_dataset(**arguments).with_resize(self.resize)

    @cached_property
    def split(self) -> Split:
        """The rows of the stored images in `dataset`, or the recomputed split if the run stored none."""
        return self._match_stored_images() if "images" in self.metadata else self._recompute_split()

    def _get_manifest(self, subset: str) -> pd.DataFrame:
        if "images" in self.metadata:
            return pd.DataFrame(self.metadata["images"][subset])
        return super()._get_manifest(subset)

    def _match_stored_images(self) -> Split:
        manifest = self.dataset.manifest[MATCHED_COLUMNS].reset_index(names="row")
        rows = {}
        for subset in self.metadata["images"]:
            matches = self._get_manifest(subset).merge(manifest, "left", on=MATCHED_COLUMNS)
            missing = matches.image[matches.row.isna()]
            if not missing.empty:
                raise InputError(
                    f"{len(missing)} {subset} images of run {self.id} are missing from --data, or have other content "
                    f"or labels there, such as {missing.iloc[0]}."
                )
            rows[subset] = matches.row.to_numpy()
        return Split(self.metadata["split"], self.metadata["seed"], **rows)

    def _recompute_split(self) -> Split:
        """Recompute the split of a format 1 run, and verify it against the stored probabilities."""
        name = self.identity["split"]
        seed = self.identity["seed"]
        default_split = make_split(self.dataset, name, seed)
        candidates = [default_split]
        if name == "official":  # the validation images may have been a random fraction of the training directory
            development = self.dataset.manifest.loc[np.union1d(default_split.train, default_split.validation)]
            validation_count = len(self.metadata["probabilities"]["validation"])
            fraction = (validation_count + 0.5) / (development.folder == "train").sum()  # `make_split` rounds down
            if fraction < 1:
                candidates.append(make_split(self.dataset, name, seed, random_validation=fraction))
        for split in candidates:
            if all(self._matches_probabilities(subset, split.subsets[subset]) for subset in ("validation", "test")):
                return split
        raise InputError(
            f"Run {self.id} was not trained on these images with split={name}, seed={seed}: its stored probabilities "
            "differ. Pass the --data, --split and --seed that it was trained with."
        )

    def _matches_probabilities(self, subset: str, rows: np.ndarray) -> bool:
        """Return whether the model reproduces the stored probabilities of `subset` on a sample of `rows`."""
        expected = np.array(self.metadata["probabilities"][subset])
        if len(rows) != len(expected):
            return False
        indices = np.unique(np.linspace(0, len(rows) - 1, VERIFIED_IMAGE_COUNT).astype(int))
        pixels = self.dataset.pixels(self.model.input_shape[1])
        errors = np.abs(predict_rows(self.model, pixels, rows[indices]) - expected[indices])
        # Rounding errors, such as those of float16 features, are far below the differences between images.
        return bool(errors.mean() < 0.02 * min(expected.std(), 0.25))
