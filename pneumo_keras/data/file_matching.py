"""Match the paths that a label table lists to files on disk.

A listed path may lack its directories or its suffix, differ in case or Unicode form, or be an absolute path on another
machine. If its file is missing, such a path may match another file, so all rows must match in the same location.
Listed paths are parsed as `PureWindowsPath`, which accepts both path separators.
"""

import logging
import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePath, PurePosixPath, PureWindowsPath

import pandas as pd

from pneumo_keras.data.directories import LABEL_BY_DIRECTORY_NAME, is_class_or_split_name
from pneumo_keras.data.file_listing import list_files
from pneumo_keras.data.images import KNOWN_SUFFIXES
from pneumo_keras.messages import format_items

logger = logging.getLogger(__name__)

MAX_OUTLIER_FRACTION = 0.1  # of the rows, for a numbered directory beside one that has most of them

type PathParts = tuple[str, ...]


def match_files(
    table_path: Path,
    table: pd.DataFrame,
    file_column: str,
    labels: pd.Series,
    image_directory: str | None = None,
    archive_directory: Path | None = None,
) -> tuple[Path, dict[int, str], dict[int, str]]:
    """Find the file that each row of a label table lists.

    Args:
        table_path: The label table's file.
        table: Its cells, indexed by row number.
        file_column: The name of the column with the paths.
        labels: The label of each row.
        image_directory: The directory to search. The default is the table's directory.
        archive_directory: The extracted archive that contains the table. Without `image_directory`, no file outside
            it is matched.

    Returns:
        The root directory of the images, the matched paths relative to it by row number, and a description of the
        problem by row number for the rows without a reliable match.
    """
    cells = table[file_column].to_dict()
    listed_paths = {row: PureWindowsPath(cell) for row, cell in cells.items()}
    if image_directory:
        root, archive_directory = Path(image_directory), None
    else:
        root = _find_default_root(table_path, listed_paths.values(), archive_directory)
    listed_paths = _strip_root_name(listed_paths, root)

    matched_paths = {}
    problems = {}
    prefixes: dict[int, PathParts] = {}
    file_index = None  # built on first use, because it walks the directory tree
    for row, listed_path in listed_paths.items():
        if path := _find_exact_file(root, listed_path, archive_directory):
            matched_paths[row] = Path(os.path.relpath(path, root)).as_posix()
            prefixes[row] = ()
            continue
        if file_index is None:
            file_index = _FileIndex(root)
        matches = file_index.find_matches(listed_path)
        if len(matches) == 1:
            matched_paths[row] = str(matches[0])
            prefixes[row] = _get_unmatched_prefix(listed_path, matches[0])
        elif matches:
            problems[row] = f"'{cells[row]}' matches {len(matches)} files"
        else:
            problems[row] = f"no file '{cells[row]}'"

    if any(prefixes.values()):
        outlier_rows = _find_outlier_rows(table, listed_paths, prefixes)
        for row in outlier_rows + _find_rows_in_other_class(labels, prefixes):
            problems[row] = (
                f"no file '{cells[row]}' in the directory of similar rows. {matched_paths[row]} may be a different "
                "image with the same name. If it is the right one, list the full relative path in every row"
            )
    return root, matched_paths, problems


class _FileIndex:
    """The files under a directory, indexed by case-folded path parts. An image is also indexed without its suffix."""

    def __init__(self, root: Path) -> None:
        self.by_full_path: dict[PathParts, list[PurePosixPath]] = defaultdict(list)
        self.by_trailing_parts: dict[PathParts, list[PurePosixPath]] = defaultdict(list)
        for path in list_files(root):
            variants = [path, path.with_suffix("")] if path.suffix.lower() in KNOWN_SUFFIXES else [path]
            for parts in map(_casefold_parts, variants):
                self.by_full_path[parts].append(path)
                for start in range(len(parts)):
                    self.by_trailing_parts[parts[start:]].append(path)

    def find_matches(self, listed_path: PureWindowsPath) -> list[PurePosixPath]:
        """Return the paths that end with a relative `listed_path`, or with which an absolute one ends."""
        parts = _casefold_parts(listed_path)
        if not listed_path.anchor:
            return self.by_full_path.get(parts) or self.by_trailing_parts.get(parts, [])
        return [path for start in range(len(parts)) for path in self.by_full_path.get(parts[start:], [])]


def _casefold_name(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _casefold_parts(path: PurePath) -> PathParts:
    return tuple(map(_casefold_name, path.parts))


def _find_exact_file(root: Path, listed_path: PureWindowsPath, boundary: Path | None = None) -> Path | None:
    """Return the file at `root / listed_path` in any Unicode form, unless it is outside the directory `boundary`."""
    name = listed_path.as_posix()
    for spelling in dict.fromkeys([name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name)]):
        path = root / spelling
        # Before Python 3.14, `Path.is_file` raises an error for a name that is too long.
        if os.path.isfile(path):  # noqa: PTH113
            path = path.parent.resolve() / path.name
            return path if boundary is None or path.is_relative_to(boundary) else None
    return None


def _find_default_root(
    table_path: Path, listed_paths: Iterable[PureWindowsPath], archive_directory: Path | None
) -> Path:
    """Return the table's directory or, if no listed file is there, its archive's or its symlink target's."""
    root = table_path.parent.resolve()
    if any(_find_exact_file(root, path, archive_directory) for path in listed_paths):
        return root
    return archive_directory or table_path.resolve().parent


def _strip_root_name(listed_paths: dict[int, PureWindowsPath], root: Path) -> dict[int, PureWindowsPath]:
    """Remove the first part of every path if it is the original name of `root`, such as `CheXpert-v1.0`."""
    if len({path.parts[:1] for path in listed_paths.values()}) != 1:
        return listed_paths
    if any(len(path.parts) < 3 or path.anchor or _find_exact_file(root, path) for path in listed_paths.values()):
        return listed_paths
    stripped_paths = {row: PureWindowsPath(*path.parts[1:]) for row, path in listed_paths.items()}
    if any(_find_exact_file(root, path) for path in stripped_paths.values()):
        return stripped_paths
    return listed_paths


def _get_unmatched_prefix(listed_path: PureWindowsPath, matched_path: PurePosixPath) -> PathParts:
    """Return the leading directories that only one of the two paths has."""
    if listed_path.anchor:
        return _casefold_parts(listed_path)[: -len(matched_path.parts)]
    return _casefold_parts(matched_path)[: -len(listed_path.parts)]


def _find_outlier_rows(
    table: pd.DataFrame, listed_paths: Mapping[int, PureWindowsPath], prefixes: Mapping[int, PathParts]
) -> list[int]:
    """Return the rows whose unmatched prefix differs from that of the other rows with the same path style.

    Class and split directories are ignored, because they legitimately differ between rows.
    """
    ignored_names = set(filter(is_class_or_split_name, set().union(*prefixes.values())))
    locations_by_style: dict[str, dict[int, PathParts]] = defaultdict(dict)
    for row, prefix in prefixes.items():
        style = _get_path_style(listed_paths[row])
        on_disk = style != "absolute"  # the prefix of an absolute path is part of the listed path
        locations_by_style[style][row] = tuple(name for name in prefix if not (on_disk and name in ignored_names))

    name_locations = locations_by_style.pop("name", {})
    outlier_rows = []
    for locations in locations_by_style.values():
        counts = Counter(locations.values())
        expected = () if () in counts else counts.most_common(1)[0][0]  # an exact match shows where the files are
        outlier_rows += [row for row, location in locations.items() if location != expected]

    # A file name among rows with paths must be in one of their directories.
    if path_rows := locations_by_style.get("relative"):
        directories = {(*prefixes[row], *_casefold_parts(listed_paths[row].parent)) for row in path_rows}
        return outlier_rows + [row for row in name_locations if prefixes[row] not in {(), *directories}]
    return outlier_rows + _find_outlier_names(table, name_locations)


def _find_outlier_names(table: pd.DataFrame, locations: Mapping[int, PathParts]) -> list[int]:
    """Return the rows whose file is outside the series of directories that has the files of the other rows.

    The directories of a series differ only in a number (`images_001`), or are each named by a cell of their rows.
    """
    counts = Counter(locations.values())
    if len(counts) < 2:
        return []
    cells_by_row = dict(zip(table.index, table.to_numpy(), strict=True))
    templates = {}
    for row, location in locations.items():
        cells = set(map(_casefold_name, cells_by_row[row]))
        templates[row] = tuple("#" if name in cells else re.sub(r"\d+", "#", name) for name in location)
    expected_template = Counter(templates.values()).most_common(1)[0][0]
    has_main_directory = max(counts.values()) > len(locations) / 2
    max_outlier_count = max(1, MAX_OUTLIER_FRACTION * len(locations)) if has_main_directory else 0
    outlier_rows = [
        row for row in locations if templates[row] != expected_template or counts[locations[row]] <= max_outlier_count
    ]
    if not outlier_rows:
        directories = (f"{'/'.join(location)}: {count:,}" for location, count in reversed(counts.most_common()))
        logger.warning(f"matched the file names in {len(counts):,} directories:{format_items(directories, 5)}")
    return outlier_rows


def _find_rows_in_other_class(labels: pd.Series, prefixes: Mapping[int, PathParts]) -> list[int]:
    """Return the rows whose file was found in the directory of the other class, if both classes have one."""
    directory_labels = {
        row: LABEL_BY_DIRECTORY_NAME[name]
        for row, prefix in prefixes.items()
        for name in prefix  # the innermost name takes precedence
        if name in LABEL_BY_DIRECTORY_NAME and not name.isdigit()
    }
    if len(set(directory_labels.values())) < 2:
        return []
    return [row for row, label in directory_labels.items() if label != labels[row]]


def _get_path_style(path: PureWindowsPath) -> str:
    if path.anchor:
        return "absolute"
    return "name" if len(path.parts) == 1 else "relative"
