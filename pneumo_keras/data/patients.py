"""Assign images to patients, and to the groups that a split must not separate."""

import re
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from pneumo_keras.data.text import is_missing_value, normalize_text

PLACEHOLDER_PATTERN = re.compile(
    r"xx+|(anon|anonymous|anonymi[sz]ed|de-?identified|removed|redacted|unknown|none|no ?id|no ?name|patient|[\W_])*"
)
SCIENTIFIC_NOTATION_PATTERN = re.compile(r"\d([.,]\d+)?e\+\d+")
PATIENT_DIRECTORY_PATTERN = re.compile(
    r"(?:^|/)((?:patient|pat|pt|subject|sub|child|pid|mrn)[ _-]?\d+)(?=/)", re.IGNORECASE
)

# The values of the manifest's `patient_source` column. Saved manifests store them.
LABEL_TABLE_SOURCE = "the sheet"
DICOM_SOURCE = "DICOM headers"
DIRECTORY_SOURCE = "folder names"
KERMANY_SOURCE = "Kermany's file names"


def normalize_patient_id(text: str) -> str:
    """Return the canonical form of a patient id, or "" for a missing value or a placeholder."""
    text = normalize_text(text)
    text = re.sub(r"[\^ ]+(?==)|[\^= ]+$", "", text)  # in DICOM, a name's trailing delimiters are optional
    text = re.sub(r"^0*(\d+?)(?:[.,]00?)?$", r"\1", text)  # spreadsheets convert 007 to 7 or 7.0, but 7,000 is not 7
    if is_missing_value(text) or PLACEHOLDER_PATTERN.fullmatch(text):
        return ""
    return text


def assign_patients(
    table_ids: Sequence[str], header_ids: Sequence[tuple[str, str]], paths: Sequence[str], kermany_ids: Sequence[str]
) -> pd.DataFrame:
    """Return each image's `patient`, and as `patient_source` the first argument that has an id for it.

    Images that share an id in any source are one patient, unless an earlier source gives them different ids.
    Kermany's ids are public and are kept. All other ids are replaced by numbers, so that no output can reveal them.
    `header_ids` has the DICOM PatientID and PatientName of each image.
    An image without an id gets a number of its own and an empty `patient_source`.
    """
    ids_by_source = {
        LABEL_TABLE_SOURCE: table_ids,
        DICOM_SOURCE: _resolve_header_ids(header_ids),
        DIRECTORY_SOURCE: [_parse_patient_directory(path) for path in paths],
        KERMANY_SOURCE: kermany_ids,
    }
    id_columns = list(ids_by_source.values())
    patients = [frozenset([row]) for row in range(len(paths))]
    for priority, ids in enumerate(id_columns):
        if any(ids):
            _merge_patients(patients, ids, earlier_columns=id_columns[:priority])

    sources = [next((name for name, ids in ids_by_source.items() if ids[row]), "") for row in range(len(paths))]
    names = {}
    private_count = 0
    for patient in dict.fromkeys(patients):
        if all(sources[row] == KERMANY_SOURCE for row in patient):
            names[patient] = kermany_ids[min(patient)]
        else:
            private_count += 1
            names[patient] = str(private_count)
    return pd.DataFrame({"patient": [names[patient] for patient in patients], "patient_source": sources})


def _merge_patients(patients: list[frozenset[int]], ids: Sequence[str], earlier_columns: list[Sequence[str]]) -> None:
    """Merge the patients that share one of `ids`, in place. `patients` has the rows of each row's patient."""
    for earlier_ids in earlier_columns:
        pairs = list(zip(ids, earlier_ids, strict=True))
        # Equal text in two sources is one id, unless some image shows that the sources number patients differently.
        if all(own == earlier for own, earlier in pairs if own and earlier):
            ids = [own or earlier for own, earlier in pairs]
    rows_by_id = defaultdict(list)
    for row, patient_id in enumerate(ids):
        if patient_id:
            rows_by_id[patient_id].append(row)

    for rows in rows_by_id.values():
        candidates = {patients[row] for row in rows}
        identified_by_source = [
            {patient for patient in candidates if any(earlier_ids[row] for row in patient)}
            for earlier_ids in earlier_columns
        ]
        if any(len(identified) > 1 for identified in identified_by_source):
            candidates = candidates.difference(*identified_by_source)
        merged_patient = frozenset().union(*candidates)
        for row in merged_patient:
            patients[row] = merged_patient


def _resolve_header_ids(header_ids: Sequence[tuple[str, str]]) -> list[str]:
    """Return each image's DICOM id, or else the only id that other files give its name, or else its name.

    All are discarded if an anonymizer has written the same one to every file.
    """
    normalized = {pair: tuple(map(normalize_patient_id, pair)) for pair in set(header_ids)}
    ids_by_name = defaultdict(set)
    for patient_id, name in normalized.values():
        if patient_id and name:
            ids_by_name[name].add(patient_id)
    id_by_name = {name: min(ids) for name, ids in ids_by_name.items() if len(ids) == 1}
    ids = [patient_id or id_by_name.get(name, name) for patient_id, name in map(normalized.__getitem__, header_ids)]
    known_ids = [patient_id for patient_id in ids if patient_id]
    if len(known_ids) > 1 and len(set(known_ids)) == 1:
        return [""] * len(ids)
    return ids


def _parse_patient_directory(path: str) -> str:
    """Return the name of the innermost patient directory in `path`, such as "patient17", or "" if there is none."""
    matches = PATIENT_DIRECTORY_PATTERN.findall(path)
    return matches[-1].casefold() if matches else ""


def compute_patient_groups(patients: pd.Series, checksums: pd.Series) -> np.ndarray:
    """Return a group number per image: its connected component in the bipartite graph of patients and checksums."""
    image_count = len(patients)
    patient_nodes = pd.factorize(patients)[0]
    checksum_nodes = pd.factorize(checksums)[0] + image_count
    node_count = 2 * image_count
    graph = coo_array((np.ones(image_count), (patient_nodes, checksum_nodes)), shape=(node_count, node_count))
    _, component_by_node = connected_components(graph, directed=False)
    return pd.factorize(component_by_node[patient_nodes])[0]
