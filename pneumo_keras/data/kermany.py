"""Recognize the Kermany dataset by its file names and class counts, which resized copies preserve."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

CLASS_COUNTS = [1583, 4273]  # normal, pneumonia
TEST_CLASS_COUNTS = [234, 390]
# Each prefix has its own counter: person7_bacteria and person7_virus are different patients.
PATIENT_PATTERN = re.compile(
    r"person\d+_(?:bacteria|virus)(?=_)|(?:NORMAL2-)?IM-\d+(?=-)|(?:NORMAL|BACTERIA|VIRUS)-\d+(?=-)"
)


def parse_kermany_patients(file_names: Sequence[str], labels: Sequence[int]) -> list[str]:
    """Return the patient id in each Kermany file name, and "" for any other name."""
    matches = map(PATIENT_PATTERN.match, file_names)
    patients = [match[0] if match else "" for match in matches]

    # DICOM viewers also name their exports IM-0001-0001, for every patient. In the Kermany dataset such names are
    # unique, and every pneumonia image has one of the other name formats.
    ambiguous_rows = [row for row, patient in enumerate(patients) if patient.startswith("IM-")]
    pneumonia_patients = [patient for patient, label in zip(patients, labels, strict=True) if label]
    has_kermany_pneumonia_names = all(patient and not patient.startswith("IM-") for patient in pneumonia_patients)
    has_repeated_names = len({file_names[row] for row in ambiguous_rows}) < len(ambiguous_rows) / 2
    if has_repeated_names or not has_kermany_pneumonia_names:
        for row in ambiguous_rows:
            patients[row] = ""
    return patients


def contains_kermany_test_set(manifest: pd.DataFrame) -> bool:
    """Return whether the test set of `manifest` has Kermany's class counts and file name formats."""
    test_rows = manifest[manifest.folder == "test"]
    if np.bincount(test_rows.label).tolist() != TEST_CLASS_COUNTS:
        return False
    file_names = [name.rpartition("/")[2] for name in test_rows.image]
    return all(parse_kermany_patients(file_names, test_rows.label.tolist()))


def is_kermany_test_set(manifest: pd.DataFrame) -> bool:
    """Return whether `manifest` lists Kermany's test set and nothing else."""
    return len(manifest) == sum(TEST_CLASS_COUNTS) and contains_kermany_test_set(manifest)


def is_kermany_dataset(manifest: pd.DataFrame) -> bool:
    """Return whether `manifest` lists the complete Kermany dataset."""
    return contains_kermany_test_set(manifest) and np.bincount(manifest.label).tolist() == CLASS_COUNTS
