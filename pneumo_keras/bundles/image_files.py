"""Find a command's image files and process them in batches. This module does not import pandas."""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import batched
from os import PathLike
from pathlib import Path

from pneumo_keras.data.file_listing import list_images
from pneumo_keras.data.images import read_files, read_image
from pneumo_keras.messages import InputError
from pneumo_keras.progress import create_progress_bar

FILES_PER_BATCH = 256


def expand_path(path: str | PathLike[str]) -> list[Path]:
    """Return the images under `path` if it is a directory, and otherwise `path` itself, which may not exist."""
    path = Path(path).expanduser()
    if path.is_dir():
        return [path / name for name in list_images(path)]
    return [path]


def find_ood_examples(path: str | Path | None) -> list[Path]:
    """Return the images under the `--unlike` path. Each is decoded, so that a corrupt file fails before training."""
    if not path:
        return []
    if not Path(path).expanduser().exists():
        raise InputError(f"No such file or directory: {path}")
    image_paths = expand_path(path)
    list(read_files(partial(read_image, size=8), image_paths))
    return image_paths


def iterate_batches[Item](items: Iterable[Item], item_count: int, description: str) -> Iterator[tuple[Item, ...]]:
    """Yield `items` in batches of `FILES_PER_BATCH`, with a progress bar if there is more than one batch."""
    batches = batched(items, FILES_PER_BATCH)
    if item_count <= FILES_PER_BATCH:  # also saves importing tqdm
        yield from batches
        return
    with create_progress_bar(description, item_count, "image") as progress_bar:
        for batch in batches:
            yield batch
            progress_bar.update(len(batch))
