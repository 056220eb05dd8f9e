"""Split a dataset into training, validation and test sets. A split depends only on the data and the seed."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from pneumo_keras.data.dataset import Dataset
from pneumo_keras.data.manifest import EXTRA_COLUMN_PREFIX, get_natural_sort_key
from pneumo_keras.messages import InputError, format_items, require_at_least

SPLITS = ("official", "random", "grouped")
HOLDOUT_FRACTION = 0.1  # of the images, for each sampled validation or test set


@dataclass(frozen=True, eq=False)
class Split:
    """Three disjoint sets of manifest rows. Create one with `make_split` or `make_folds`.

    Attributes:
        name: One of `SPLITS`, or the name of a fold, such as "fold-1".
        seed: The seed that the rows were sampled with.
        train: The row indices of the training set.
        validation: The row indices of the validation set.
        test: The row indices of the test set.
        random_validation: The argument of `make_split`. None unless `name` is "official".
        validation_seed: The argument of `make_split`. None unless `name` is "official".
    """

    name: str
    seed: int
    train: np.ndarray
    validation: np.ndarray
    test: np.ndarray
    random_validation: float | None = None
    validation_seed: int | None = None

    @property
    def subsets(self) -> dict[str, np.ndarray]:
        """The row indices by subset name: "train", "validation" and "test"."""
        return {"train": self.train, "validation": self.validation, "test": self.test}


def available_splits(dataset: Dataset, first: str = "official") -> list[str]:
    """List the split names that apply to a dataset.

    Args:
        dataset: The dataset to split.
        first: The name to list first, if it applies.

    Returns:
        The names in `SPLITS`, without "official" if `dataset` has no predefined test set.
    """
    names = [name for name in SPLITS if name != "official" or dataset.has_official_split]
    return sorted(names, key=lambda name: name != first)


def make_split(
    dataset: Dataset,
    name: str,
    seed: int = 0,
    *,
    random_validation: float | None = None,
    validation_seed: int | None = None,
) -> Split:
    """Split a dataset into training, validation and test sets.

    Args:
        dataset: The dataset to split.
        name: "official" keeps the predefined test set, excludes all other images that share a patient or content
            with it, and samples 10% of the rest for validation, by patient. "random" pools all images and samples
            10% each for testing and validation, stratified by class. "grouped" does the same by patient.
        seed: The seed of the sampling.
        random_validation: For "official" only: use this fraction of the predefined training set for validation,
            ignoring patients and classes, as some papers do. The predefined validation set is then unused.
        validation_seed: With `random_validation`: select the validation images that Keras's
            `image_dataset_from_directory` selects with this seed, regardless of `seed`.

    Returns:
        The manifest row indices of each set.

    Raises:
        InputError: If `name` is unknown, if "official" has no predefined test set, or if a set would lack a class.
    """
    if name not in SPLITS:
        raise InputError(f"Unknown split '{name}'. Choose from {', '.join(SPLITS)}.")
    if name == "official":
        split = _make_official_split(dataset, seed, random_validation, validation_seed)
    else:
        split = _make_pooled_split(dataset.manifest, name, seed)

    labels = dataset.manifest.label
    if name == "official" and labels[split.test].nunique() < 2:
        raise InputError("The test set has only one class, so it cannot score a model. Add images of the other class.")
    _require_both_classes(split, labels)
    return split


def make_folds(dataset: Dataset, fold_count: int, seed: int = 0) -> list[Split]:
    """Divide all images into cross-validation folds by patient. A predefined test set is pooled with the rest.

    The folds are those of the label table's fold column or, without one, those of `StratifiedGroupKFold`.

    Args:
        dataset: The dataset to split.
        fold_count: The number of folds.
        seed: The seed of the sampling.

    Returns:
        A split for each fold, which is its test set. Its validation set is 10% of the other images, by patient.

    Raises:
        InputError: If `fold_count` is below 2, if a set would lack a class, or if the fold column has a blank cell,
            another number of folds, or a patient in two folds.
    """
    require_at_least(2, folds=fold_count)
    manifest = dataset.manifest
    if "fold" in dataset.column_names:
        fold_numbers = _read_fold_numbers(manifest, dataset.column_names["fold"], fold_count)
    else:
        fold_numbers = _sample_fold_numbers(manifest, fold_count, seed)
    random_state = np.random.RandomState(seed)
    splits = []
    for number in np.unique(fold_numbers):
        candidates = manifest[fold_numbers != number]
        validation, train = _sample_groups(candidates, round(HOLDOUT_FRACTION * len(candidates)), random_state)
        split = Split(f"fold-{number}", seed, train, validation, np.flatnonzero(fold_numbers == number))
        _require_both_classes(split, manifest.label)
        splits.append(split)
    return splits


def _sample_fold_numbers(manifest: pd.DataFrame, fold_count: int, seed: int) -> np.ndarray:
    from sklearn.model_selection import StratifiedGroupKFold  # slow to import

    patient_count = manifest.groupby("label").group.nunique().min()
    if patient_count < fold_count:
        raise InputError(f"Too few patients for {fold_count} folds: one class has only {patient_count}.")
    splitter = StratifiedGroupKFold(fold_count, shuffle=True, random_state=seed)
    fold_numbers = np.zeros(len(manifest), int)
    for number, (_, test) in enumerate(splitter.split(manifest, manifest.label, manifest.group), start=1):
        fold_numbers[test] = number
    return fold_numbers


def _read_fold_numbers(manifest: pd.DataFrame, column_name: str, fold_count: int) -> np.ndarray:
    """Return the fold column's numbers. Other values, which could identify a patient, are numbered in sorted order."""
    cells = manifest[EXTRA_COLUMN_PREFIX + column_name]
    advice = "Correct the column, or ignore it with --column fold=none"
    if (cells == "").any():
        images = format_items(manifest.image[cells == ""])
        raise InputError(f"The column '{column_name}' gives no fold for these images. {advice}:{images}")
    is_leaked = cells.groupby(manifest.group).transform("nunique") > 1
    if is_leaked.any():
        images = format_items(f"{manifest.image[row]}: fold {cell}" for row, cell in cells[is_leaked].items())
        raise InputError(f"The column '{column_name}' puts one patient or file in two folds. {advice}:{images}")
    if cells.nunique() != fold_count:
        raise InputError(f"The column '{column_name}' has {cells.nunique()} folds, not {fold_count}. {advice}.")
    if cells.str.fullmatch("[1-9]?[0-9]").all():
        return cells.astype(int).to_numpy()
    return pd.Index(sorted(cells.unique(), key=get_natural_sort_key)).get_indexer(cells) + 1


def _require_both_classes(split: Split, labels: pd.Series) -> None:
    for subset, rows in split.subsets.items():
        if labels[rows].nunique() < 2:
            raise InputError(
                f"Too few images or patients for the {split.name} split: its {subset} set would lack a class."
            )


def _make_official_split(
    dataset: Dataset, seed: int, random_validation: float | None, validation_seed: int | None
) -> Split:
    if not dataset.has_official_split:
        raise InputError("The official split needs a test directory, or a label table with a split column.")
    manifest = dataset.manifest
    test = np.flatnonzero(manifest.folder == "test")
    candidates = manifest[~manifest.group.isin(manifest.group[test])]
    if candidates.empty:
        raise InputError("No image is left to train on: each is in the test set, or shares a patient with it.")

    random_state = np.random.RandomState(seed)  # unlike Generator, its stream is stable across NumPy versions
    if random_validation:
        candidates = candidates[candidates.folder == "train"]
        validation_count = int(random_validation * len(candidates))
        if validation_seed is None:
            shuffled_rows = random_state.permutation(candidates.index)
            validation, train = np.split(shuffled_rows, [validation_count])
        else:  # Keras sorts the files by class and name, shuffles them, and validates on the last ones
            sorted_rows = candidates.sort_values(["label", "image"]).index
            shuffled_rows = np.random.RandomState(validation_seed).permutation(sorted_rows)
            train, validation = np.split(shuffled_rows, [len(candidates) - validation_count])
        train, validation = np.sort(train), np.sort(validation)
    else:
        validation, train = _sample_groups(candidates, round(HOLDOUT_FRACTION * len(candidates)), random_state)
    return Split("official", seed, train, validation, test, random_validation, validation_seed)


def _make_pooled_split(manifest: pd.DataFrame, name: str, seed: int) -> Split:
    if name == "random":
        manifest = manifest.assign(group=manifest.index)  # one group per image
    random_state = np.random.RandomState(seed)
    holdout_count = round(HOLDOUT_FRACTION * len(manifest))
    test, remaining_rows = _sample_groups(manifest, holdout_count, random_state)
    validation, train = _sample_groups(manifest.loc[remaining_rows], holdout_count, random_state)
    return Split(name, seed, train, validation, test)


def _sample_groups(
    manifest: pd.DataFrame, row_count: int, random_state: np.random.RandomState
) -> tuple[np.ndarray, np.ndarray]:
    """Sample about `row_count` rows in complete groups, stratified by class. Return them and the remaining rows."""
    groups = manifest.groupby("group").label.agg(label="max", image_count="size")
    groups = groups.iloc[random_state.permutation(len(groups))]

    normal_count = groups.image_count[groups.label == 0].sum()
    normal_quota = round(row_count * normal_count / max(1, len(manifest)))
    class_quotas = groups.label.map({0: normal_quota, 1: row_count - normal_quota}).clip(lower=1)
    preceding_counts = groups.groupby("label").image_count.cumsum() - groups.image_count
    is_sampled = manifest.group.isin(groups.index[preceding_counts < class_quotas])
    return manifest.index[is_sampled].to_numpy(), manifest.index[~is_sampled].to_numpy()
