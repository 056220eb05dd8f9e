"""The ImageNet checkpoints, and their download from Hugging Face."""

import logging
from functools import cache
from pathlib import Path

from pneumo_keras.data import Dataset
from pneumo_keras.messages import InputError

logger = logging.getLogger(__name__)

CHECKPOINT_FILE_NAME = "model.safetensors"
CHECKPOINTS = {  # the repository and its pinned commit
    "densenet121": ("timm/densenet121.tv_in1k", "f0d0f2698a02cb133b09d48396db6e1e46fe9f3b"),
    "densenet169": ("timm/densenet169.tv_in1k", None),  # untested and unpinned: a run records the commit that it used
    "densenet201": ("timm/densenet201.tv_in1k", "8d2e0f14ef7363343a1a15d6535db01e161ab3a9"),
    "efficientnet_b4": ("timm/efficientnet_b4.ra2_in1k", "442c00e15609ff467772913d230768706a406aca"),
    "resnet18": ("timm/resnet18.a1_in1k", "491b427b45c94c7fb0e78b5474cc919aff584bbf"),
}


class WeightsUnavailableError(InputError):
    """A pretrained checkpoint is not cached and cannot be downloaded."""


@cache
def fetch_weights(name: str) -> Path:
    """Return the checkpoint's path, downloading it on first use. Its directory is named after its commit."""
    import huggingface_hub  # slow to import, and demo runs do not need it

    repository, revision = CHECKPOINTS[name]
    # For an unpinned revision, `hf_hub_download` would query the server even if the file is cached.
    cached_path = huggingface_hub.try_to_load_from_cache(repository, CHECKPOINT_FILE_NAME, revision=revision)
    if isinstance(cached_path, str):
        return Path(cached_path)
    try:
        return Path(huggingface_hub.hf_hub_download(repository, CHECKPOINT_FILE_NAME, revision=revision))
    except Exception as error:  # the client's exceptions have no narrower common base class
        first_line = str(error).strip().partition("\n")[0]
        message = f"{describe_missing_weights(name)} The cause: {type(error).__name__}: {first_line}"
        raise WeightsUnavailableError(message) from error


def describe_missing_weights(name: str) -> str:
    """Describe a failed download for a report. The cause is omitted, since it may contain a local path or a proxy."""
    repository, _ = CHECKPOINTS[name]
    return f"The weights {repository} could not be downloaded from Hugging Face."


def select_weights(dataset: Dataset) -> str | None:
    """Select the `weights` argument of `load_backbone` for a study.

    Args:
        dataset: The dataset on which the study runs.

    Returns:
        "generated" for the demo dataset, so that a demo downloads nothing. None for the recorded dataset, which has no
        images to train on. "imagenet" otherwise.
    """
    if dataset.is_demo:
        return "generated"
    return None if dataset.is_recorded else "imagenet"


def filter_available_backbones(names: list[str]) -> list[str]:
    """Return the `names` whose checkpoints are available, and log the reason for each of the others.

    Raises:
        WeightsUnavailableError: If no checkpoint is available.
    """
    error_by_name = {name: get_download_error(name) for name in names}
    available_names = [name for name in names if not error_by_name[name]]
    errors = [error for error in error_by_name.values() if error]
    if not available_names:
        raise WeightsUnavailableError(" ".join(errors))
    for error in errors:
        logger.warning(error)
    return available_names


def get_download_error(name: str) -> str:
    """Fetch a checkpoint, and return the error message, or an empty string on success."""
    try:
        fetch_weights(name)
    except WeightsUnavailableError as error:
        return str(error)
    return ""
