"""The input of an export: a trained model with its provenance, taken from a run or from an existing bundle."""

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from pneumo_keras.bundles.bundle import Bundle
from pneumo_keras.bundles.fine_tuning import load_base_bundle
from pneumo_keras.bundles.perceptual_hashes import compute_perceptual_hashes, find_near_duplicates
from pneumo_keras.data import Dataset, Split, make_split
from pneumo_keras.data.images import read_files
from pneumo_keras.messages import InputError
from pneumo_keras.storage.hashing import compute_hash

if TYPE_CHECKING:
    import keras

    from pneumo_keras.training import Run


@dataclass(frozen=True)
class TrainedModel:
    """A Keras model with the data and settings that it was trained with."""

    model: "keras.Model"
    name: str
    run_id: str
    run_type: str
    dataset: Dataset
    split: Split
    threshold: float
    pretrained_weights: str  # a description, or "" for random initialization
    base_bundle: Bundle | None = None  # the bundle that the model was fine-tuned from
    threshold_rule: str = ""  # how `threshold` was selected, if that is known

    @classmethod
    def from_run(cls, run: "Run", quick: bool = False) -> "TrainedModel":
        """Load a finished run. `quick` marks it as a quick run even if its metadata does not."""
        base_bundle = load_base_bundle(run)
        return cls(
            model=run.load_model(),
            name=run.identity["model"],
            run_id=run.id,
            run_type="quick" if quick or run.metadata.get("quick") else "full",
            dataset=run.dataset,
            split=run.split,
            threshold=run.threshold,
            pretrained_weights=f"the bundle {base_bundle.name}" if base_bundle else run.metadata.get("weights", ""),
            base_bundle=base_bundle,
        )

    @classmethod
    def from_bundle(cls, bundle: Bundle, dataset: Dataset) -> "TrainedModel":
        """Load a bundle's model and recreate its split of `dataset`, which must be the data that it was trained on."""
        training = bundle.metadata["training"]
        if training["data"]["fingerprint"] != dataset.fingerprint:
            raise InputError(
                f"{bundle.directory} was trained on other images or labels: {training['data']['description']}."
            )
        split = make_split(dataset, training["split"], training["seed"])
        if bundle.metadata.get("adaptation"):
            raise InputError(
                f"Cannot export {bundle.directory}: it was fine-tuned from another bundle. "
                "Export its run, or train it again."
            )
        if not _is_trained_on_split(bundle, dataset, split):
            raise InputError(
                f"Cannot export {bundle.directory}: its training images differ from split={split.name}, "
                f"seed={split.seed}. Export its run, or train it again."
            )
        return cls(
            model=bundle.load_keras_model(),
            name=bundle.name,
            run_id=compute_hash(bundle.metadata["sha256"]["model.keras"]),
            run_type=bundle.run_type,
            dataset=dataset.with_resize(bundle.resize),
            split=split,
            threshold=bundle.threshold,
            pretrained_weights=bundle.metadata["pretrained"],
            threshold_rule=bundle.metadata.get("threshold_rule", ""),
        )


def _is_trained_on_split(bundle: Bundle, dataset: Dataset, split: Split) -> bool:
    """Compare image hashes, because a split with the same name and size may have training images in its test set."""
    if len(split.train) != bundle.metadata["training"]["images"]:
        return False
    paths = dataset.subset(np.union1d(split.train, split.validation)).paths
    images = read_files(partial(bundle.preprocess_file, keep_untrimmed=True), paths)
    return bool(find_near_duplicates(compute_perceptual_hashes(images), bundle.training_hashes).all())
