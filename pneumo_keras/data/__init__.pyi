from .dataset import CLASSES, Dataset
from .images import read_image
from .sources import load_dataset
from .splits import SPLITS, Split, available_splits, make_folds, make_split

__all__ = [
    "CLASSES",
    "SPLITS",
    "Dataset",
    "Split",
    "available_splits",
    "load_dataset",
    "make_folds",
    "make_split",
    "read_image",
]
