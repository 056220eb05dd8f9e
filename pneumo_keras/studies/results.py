"""`Results`, the reports of one output directory that can be compared with each other."""

from collections import defaultdict
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from pneumo_keras.data.sources import load_dataset
from pneumo_keras.evaluation.predictions import MODEL_COLUMNS, PREDICTION_COLUMNS
from pneumo_keras.messages import InputError
from pneumo_keras.paths import REFERENCE_REPORTS_DIRECTORY
from pneumo_keras.reporting.provenance import format_dataset_name
from pneumo_keras.reporting.records import Records
from pneumo_keras.storage.hashing import compute_hash
from pneumo_keras.storage.output_directory import list_output_directories
from pneumo_keras.storage.output_metadata import RUN_TYPES, read_metadata
from pneumo_keras.studies.discovery import list_studies


class Results:
    """The latest report of each study that has a given run type, including archived reports.

    Summary studies are excluded. If the reports are full runs on the Kermany set, the reference results replace the
    model studies that the directory lacks.

    Args:
        output_directory: The directory of the reports. By default, that of the reference results.
        run_type: The run type to read. By default, the highest-priority one that a model study has.

    Attributes:
        studies: Every study that is not a summary, by name.
        run_type: The run type of the reports.
        records: The records of each study that has a report, by name.
        compared_records: The records of the model studies that used the same images as the first one.
        reference_studies: The names of the studies whose records were added from the reference results.
    """

    def __init__(self, output_directory: str | Path | None = None, run_type: str | None = None) -> None:
        self.studies = {name: study for name, study in list_studies().items() if study.role != "summary"}
        run_type_by_directory = {
            directory: read_metadata(directory)["kind"]
            for name in self.studies
            for directory in list_output_directories(Path(output_directory or REFERENCE_REPORTS_DIRECTORY) / name)
        }
        self.run_type = run_type or self._select_run_type(run_type_by_directory)
        self.records: dict[str, Records] = {}
        for directory, directory_run_type in run_type_by_directory.items():
            if directory_run_type == self.run_type and directory.name not in self.records:
                self.records[directory.name] = Records.read(directory)

        self.compared_records = self._select_comparable_records()
        self.reference_studies = self._list_reference_studies()
        for name in self.reference_studies:
            self.records[name] = Records.read(REFERENCE_REPORTS_DIRECTORY / name)
            self.compared_records[name] = self.records[name]

    @cached_property
    def predictions(self) -> pd.DataFrame:
        """The test and external predictions of each study's main models, with one row per run and image."""
        predictions = self._concatenate_tables("predictions", PREDICTION_COLUMNS)
        return predictions.query("subset in ('test', 'external')")[PREDICTION_COLUMNS]

    @cached_property
    def models(self) -> pd.DataFrame:
        """The runs of each study's main models, with one row per run."""
        return self._models_with_study.drop(columns="study")

    @cached_property
    def _models_with_study(self) -> pd.DataFrame:
        return self._concatenate_tables("models", MODEL_COLUMNS)

    @property
    def baseline_predictions(self) -> pd.DataFrame:
        """The predictions of the constant "always pneumonia" model, on the images of each split's first seed."""
        rows = self.predictions.drop_duplicates(["split", "seed", "subset", "image"])
        rows = rows[rows.seed == rows.groupby("split").seed.transform("min")]
        return rows.assign(model="always pneumonia", probability=1.0, prediction=1)

    @cached_property
    def fingerprint(self) -> str:
        """The hash of the predictions of every report."""
        directories = [records.directory for records in self.records.values() if records.directory]
        return compute_hash([(directory / "predictions.csv").read_text(encoding="utf-8") for directory in directories])

    @property
    def metadata(self) -> dict[str, Any]:
        """The metadata that a summary report inherits. It raises `InputError` if there is no model to compare."""
        if not self.compared_records:
            raise InputError("There is no report of an image model to compare. Run `pneumo reproduce` first.")
        provenances = [records.provenance for records in self.compared_records.values()]
        datasets = provenances[0]["data"]
        return {
            "kind": provenances[0]["kind"],
            "caveat": provenances[0]["caveat"],
            "data": {role: entry | {"description": self._summarize_images(role)} for role, entry in datasets.items()},
            "results": self.fingerprint,
            "private": any(provenance.get("private", True) for provenance in provenances),
            "the_kits": all(provenance.get("the_kits") for provenance in provenances),
            "work": {"kind": self.run_type, "data": datasets["data"]["fingerprint"]},
        }

    def describe_images(self, role: str = "data") -> dict[str, str]:
        """Describe the images that each model's study used.

        Args:
            role: The dataset to describe: "data" or "external".

        Returns:
            The descriptions by model name, without the models whose study has no such dataset.
        """
        descriptions = {}
        for model, study_name in self._models_with_study[["model", "study"]].to_numpy():
            datasets = self.compared_records[study_name].provenance["data"]
            if role in datasets:
                descriptions[model] = format_dataset_name(datasets[role])
        return descriptions

    def _summarize_images(self, role: str) -> str:
        """Describe the images in `role`, naming the models if they did not all use the same images."""
        models_by_description = defaultdict(list)
        for model, description in self.describe_images(role).items():
            models_by_description[description].append(model)
        if len(models_by_description) == 1:
            return next(iter(models_by_description))
        return "; ".join(f"{text} for {', '.join(models)}" for text, models in models_by_description.items())

    def _is_model_study(self, name: str) -> bool:
        return self.studies[name].role == "model"

    def _select_run_type(self, run_type_by_directory: dict[Path, str]) -> str:
        """Return the highest-priority run type of the model studies or, if they have no report, of all studies."""
        run_types = [run_type for path, run_type in run_type_by_directory.items() if self._is_model_study(path.name)]
        return min(run_types or run_type_by_directory.values(), key=RUN_TYPES.index, default="full")

    def _select_comparable_records(self) -> dict[str, Records]:
        candidates = {name: records for name, records in self.records.items() if self._is_model_study(name)}
        if not candidates:
            return {}
        first = next(iter(candidates.values()))
        return {name: records for name, records in candidates.items() if _have_same_images(records, first)}

    def _list_reference_studies(self) -> list[str]:
        """Return the model studies without a report whose reference results are comparable with the others."""
        first = next(iter(self.compared_records.values()), None)
        missing_names = [name for name in self.studies if self._is_model_study(name) and name not in self.records]
        if self.run_type != "full" or first is None or not missing_names or not _has_reference_images(first):
            return []
        return [name for name in missing_names if read_metadata(REFERENCE_REPORTS_DIRECTORY / name)]

    def _concatenate_tables(self, table_name: str, columns: list[str]) -> pd.DataFrame:
        """Return the main models' rows of one table of every compared study, with a `study` column."""
        tables = []
        used_model_names: set[str] = set()
        for study_name in self.studies:
            if study_name not in self.compared_records:
                continue
            rows = self.compared_records[study_name].select(table_name, role="main")
            # A copied study may keep its model names, and its runs must not count as further seeds of the original.
            model_names = rows.model.mask(rows.model.isin(used_model_names), rows.model + f" ({study_name})")
            tables.append(rows.assign(model=model_names, study=study_name))
            used_model_names.update(rows.model)
        return pd.concat(tables, ignore_index=True) if tables else pd.DataFrame(columns=[*columns, "study"])


def _have_same_images(first: Records, second: Records) -> bool:
    fingerprints = {records.provenance["data"]["data"]["fingerprint"] for records in (first, second)}
    return len(fingerprints) == 1 or (_has_reference_images(first) and _has_reference_images(second))


def _has_reference_images(records: Records) -> bool:
    """Compare names, labels and directories with the Kermany set, so that the originals and a resized copy match."""
    columns = ["image", "label", "folder"]
    return "images" in records.tables and records.images[columns].equals(load_dataset("recorded").manifest[columns])
