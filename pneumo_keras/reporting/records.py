"""`Records`, the tables from which a study's report is rendered. They contain no weights and no radiograph."""

import io
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from pneumo_keras.evaluation.predictions import MODEL_COLUMNS, RUN_COLUMNS
from pneumo_keras.messages import InputError
from pneumo_keras.storage.csv_io import read_csv, write_csv
from pneumo_keras.storage.migrations import add_role_columns, migrate_format_1_fingerprints
from pneumo_keras.storage.output_metadata import read_metadata

if TYPE_CHECKING:
    from pneumo_keras.training import Job


class MissingRecordsError(InputError):
    """A notebook asked for recorded results that do not exist."""

    def _render_traceback_(self) -> list[str]:
        """Make Jupyter show the message without a traceback."""
        return [str(self)]


@dataclass(repr=False)
class Records:
    """A study's tables. Each is also an attribute, such as `records.predictions`.

    Attributes:
        tables: The tables by name.
        provenance: The metadata of the report from which the tables were read. It is empty for new records.
        directory: The directory of that report, or None.
    """

    tables: dict[str, pd.DataFrame] = field(default_factory=dict)
    provenance: dict[str, Any] = field(default_factory=dict)
    directory: Path | None = None

    @classmethod
    def read(cls, directory: Path) -> "Records":
        """Read every table of the report in `directory`."""
        provenance = read_metadata(directory)
        file_names = [name for name in provenance["files"] if name.endswith(".csv")]
        tables = {name.removesuffix(".csv"): read_csv(directory / name) for name in file_names}
        if provenance["format"] == 1:
            tables["models"] = add_role_columns(tables["models"])
            provenance["work"] = migrate_format_1_fingerprints(provenance, tables["models"])
        return cls(tables, provenance, directory)

    def write(self, directory: Path) -> None:
        """Write each table to `directory/NAME.csv`. The `models` table first gets all of its standard columns."""
        extra_columns = [column for column in self.models if column not in MODEL_COLUMNS]
        self.tables["models"] = self.models.reindex(columns=[*MODEL_COLUMNS, *extra_columns])
        for name, table in self.tables.items():
            write_csv(table, directory / f"{name}.csv")

    def __getattr__(self, name: str) -> pd.DataFrame:
        if name.startswith("_") or (self.tables and name not in self.tables):
            raise AttributeError(f"The records have no table '{name}'.")
        if not self.tables:
            raise MissingRecordsError("These records belonged to a previous recipe. Run the training cell again.")
        return self.tables[name]

    def __repr__(self) -> str:
        row_counts = ", ".join(f"{name}: {len(table):,} rows" for name, table in self.tables.items())
        return f"Records({row_counts})"

    def set_table(self, name: str, table: pd.DataFrame) -> None:
        """Add or replace a table."""
        self.tables[name] = _round_trip_csv(table)

    def append_rows(self, name: str, rows: pd.DataFrame) -> None:
        """Append `rows` to a table, which is created if necessary."""
        self.tables[name] = pd.concat([self.tables.get(name), _round_trip_csv(rows)], ignore_index=True)

    def select(self, name: str, **filters: object) -> pd.DataFrame:
        """Select rows of a table, as in `records.select("history", split="official", role="main")`.

        Args:
            name: The name of the table.
            **filters: The required value of each column. A column that the table lacks, such as `role`, is looked up
                in the `models` row of each row's run.

        Returns:
            The matching rows, with the table's columns. If the table does not exist, an empty DataFrame.
        """
        rows = self.tables.get(name, pd.DataFrame())
        if rows.empty:
            return rows
        joined_columns = sorted(filters.keys() - set(rows))
        if joined_columns:
            rows = rows.merge(self.models[[*RUN_COLUMNS, *joined_columns]])
        for column, value in filters.items():
            rows = rows[rows[column] == value]
        return rows.drop(columns=joined_columns)

    def has_predictions(self, job: "Job", subset: str = "test") -> bool:
        """Return whether the predictions of `job` on `subset` are recorded."""
        return not self.select("predictions", **job.identity, subset=subset).empty


def _round_trip_csv(table: pd.DataFrame) -> pd.DataFrame:
    """Return `table` as it will be read from its file, so that a report rendered later has identical numbers."""
    buffer = io.StringIO()
    write_csv(table, buffer)
    return read_csv(io.StringIO(buffer.getvalue()))
