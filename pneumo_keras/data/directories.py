"""Infer the label and the split of each image from its directory names, at any depth."""

import filecmp
import posixpath
import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from pneumo_keras.data.file_listing import list_images
from pneumo_keras.data.manifest import ImageEntry
from pneumo_keras.data.text import normalize_text
from pneumo_keras.messages import InputError, format_items

LABEL_BY_DIRECTORY_NAME = {
    **dict.fromkeys(["normal", "healthy", "negative", "0"], 0),
    **dict.fromkeys(["pneumonia", "bacteria", "bacterial", "virus", "viral", "opacity", "positive", "1"], 1),
}
AMBIGUOUS_SPLIT = "ambiguous"
SPLIT_WORD_PATTERNS = {
    "train": r"train(ing|val)?",
    "val": r"val(id|idate|idation)?|dev",
    "test": r"test(s|ing)?|holdout|heldout",
    AMBIGUOUS_SPLIT: r"eval(uation)?|folds?|unseen",
}
SPLIT_SUFFIX_PATTERN = "set|data|dataset|images|imgs|split"
NEGATION_WORDS = {"not", "non", "no"}


def scan_directory(root: Path) -> list[ImageEntry]:
    """Return an entry for each image under `root`, with the label and the split that its directories name."""
    paths = list_images(root)
    directories = {path.parent for path in paths}
    class_depths = _find_class_depths(directories)
    if unlabeled_directories := directories - class_depths.keys():
        unlabeled_paths = [root / path for path in paths if path.parent in unlabeled_directories]
        if unreadable_directories := [str(path) for path in unlabeled_paths if path.is_dir()]:
            raise InputError(f"No permission to read these directories:{format_items(unreadable_directories)}")
        raise InputError(
            "Pass a directory with NORMAL and PNEUMONIA subdirectories, or a label table. The images in these "
            "directories are in neither class:"
            + format_items(sorted(str(root / directory) for directory in unlabeled_directories))
        )

    splits = infer_splits(directories)
    entries = []
    first_paths: dict[tuple[str, ...], PurePosixPath] = {}
    for path in paths:
        class_depth = class_depths[path.parent]
        split = splits[path.parent]
        # Kaggle's archive contains a second copy of the directory tree one level deeper. Skip such copies.
        first_path = first_paths.setdefault((split, *path.parts[class_depth:]), path)
        if len(path.parts) != len(first_path.parts) and filecmp.cmp(root / first_path, root / path, shallow=False):
            continue
        label = LABEL_BY_DIRECTORY_NAME[path.parts[class_depth].strip().lower()]
        entries.append(ImageEntry(str(path), label, split))
    return entries


def parse_split_name(name: str) -> str:
    """Return the split in a directory name or table cell: "train", "val", "test", `AMBIGUOUS_SPLIT`, or "" if none."""
    words = _tokenize_name(name)
    splits = set()
    for split, pattern in SPLIT_WORD_PATTERNS.items():
        if any(re.fullmatch(f"({pattern})({SPLIT_SUFFIX_PATTERN})?", word) for word in words):
            splits.add(split)
    if not splits:
        return ""
    if len(splits) > 1:
        splits.discard(AMBIGUOUS_SPLIT)  # `test_fold` is the test split
    if splits == {"train", "val"}:  # `make_split` pools these two anyway
        return "train"
    if len(splits) > 1 or NEGATION_WORDS.intersection(words):
        return AMBIGUOUS_SPLIT
    return splits.pop()


def is_class_or_split_name(name: str) -> bool:
    """Return whether `name` names a class or a split and nothing else: `test_set` does, and `test_old` does not."""
    if name.lower() in LABEL_BY_DIRECTORY_NAME:
        return True
    words = [word for word in _tokenize_name(name) if not re.fullmatch(SPLIT_SUFFIX_PATTERN, word)]
    return bool(words) and all(map(parse_split_name, words))


def infer_splits(directories: Iterable[PurePosixPath]) -> dict[PurePosixPath, str]:
    """Return the split of each image directory, or "" for all of them if none names a split.

    Raises:
        InputError: If the split of a directory is ambiguous.
    """
    directories = set(directories)
    common_parts = _get_common_parts(directories)
    named_splits = {
        directory: {parse_split_name(name) for name in directory.parts[len(common_parts) :]} - {""}
        for directory in directories
    }
    if not any(named_splits.values()):
        return dict.fromkeys(directories, _infer_common_split(common_parts))

    has_train_directory = {"train"} in named_splits.values()
    splits = {}
    problems = []
    for directory, candidates in named_splits.items():
        if candidates == {"train", "val"}:
            splits[directory] = "train"
        elif AMBIGUOUS_SPLIT in candidates or len(candidates) > 1:
            problems.append(f"{directory}: the split is ambiguous")
        elif has_train_directory and not candidates:
            problems.append(f"{directory}: names no split, although other directories do")
        else:
            splits[directory] = min(candidates, default="train")
    if problems:
        raise InputError(
            "Cannot infer the split of these directories. Name them train, val or test, "
            f"or pass a label table with a split column:{format_items(sorted(problems))}"
        )
    return splits


def _infer_common_split(common_parts: tuple[str, ...]) -> str:
    """Return the split that the common parent of all images names. A longer name, such as `test_data`, names none."""
    words = _tokenize_name(common_parts[-1]) if common_parts else []
    if len(words) != 1:
        return ""
    split = parse_split_name(words[0])
    return "" if split == AMBIGUOUS_SPLIT else split


def _tokenize_name(name: str) -> list[str]:
    """Return the lowercase words of `name`: `TestSet_2` gives "test" and "set"."""
    name = normalize_text(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))
    name = re.sub(r"\b(hold|held)[ _-]out", r"\1out", name)
    return re.findall(r"[^\W\d_]+", name)


def _get_common_parts(directories: set[PurePosixPath]) -> tuple[str, ...]:
    return PurePosixPath(posixpath.commonpath(list(directories))).parts


def _find_class_depths(directories: set[PurePosixPath]) -> dict[PurePosixPath, int]:
    """Return the index of the path part that names each directory's class. Omit a directory without a unique class."""
    project_directories = _find_project_directories(directories)
    class_depths = {}
    for directory in directories:
        class_names = {
            depth: name
            for depth, name in _find_class_names(directory).items()
            if directory.parts[: depth + 1] not in project_directories
        }
        # A word has priority over `0` or `1`, which may be a patient id or a version number.
        class_words = {depth: name for depth, name in class_names.items() if not name.isdigit()}
        candidates = class_words or class_names
        if len({LABEL_BY_DIRECTORY_NAME[name] for name in candidates.values()}) == 1:
            class_depths[directory] = min(candidates)
    return class_depths


def _find_project_directories(directories: set[PurePosixPath]) -> set[tuple[str, ...]]:
    """Return the path parts of the directories that have a class name but are not a class.

    For example, a directory `pneumonia` is not a class if it contains every image, or a subdirectory `NORMAL`.
    """
    common_depth = len(_get_common_parts(directories))
    project_directories = set()
    for directory in directories:
        class_names = _find_class_names(directory)
        for depth, name in class_names.items():
            nested_labels = {
                LABEL_BY_DIRECTORY_NAME[nested_name]
                for nested_depth, nested_name in class_names.items()
                if nested_depth > depth and not nested_name.isdigit()
            }
            contains_other_class = bool(nested_labels - {LABEL_BY_DIRECTORY_NAME[name]})
            contains_all_images = depth < common_depth and len(directories) > 1
            if contains_other_class or contains_all_images:
                project_directories.add(directory.parts[: depth + 1])
    return project_directories


def _find_class_names(directory: PurePosixPath) -> dict[int, str]:
    """Return the path parts that are keys of `LABEL_BY_DIRECTORY_NAME`, by index."""
    names = [part.strip().lower() for part in directory.parts]
    return {depth: name for depth, name in enumerate(names) if name in LABEL_BY_DIRECTORY_NAME}
