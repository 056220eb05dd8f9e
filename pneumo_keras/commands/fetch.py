"""`pneumo fetch`: download the images and the pretrained weights for offline use."""

from collections.abc import Mapping
from typing import Any

from pneumo_keras.data.sources import open_dataset
from pneumo_keras.messages import InputError
from pneumo_keras.training.backbones.weights import CHECKPOINTS, get_download_error


def fetch_resources(data: str | None, columns: Mapping[str, Any]) -> dict[str, str]:
    """Download the images and each backbone's weights, and return the error message of each, or "" if it is ready."""
    errors = {"images": ""}
    try:
        open_dataset(data, columns).pixels()
    except InputError as error:
        errors["images"] = str(error)
    return errors | {name: get_download_error(name) for name in CHECKPOINTS}
