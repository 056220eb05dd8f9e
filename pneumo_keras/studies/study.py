"""`Study`, a notebook with an entry in `papers/`, and the functions that find one."""

import inspect
import logging
import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import jupytext
from nbformat import NotebookNode

from pneumo_keras.evaluation.claims import Claim
from pneumo_keras.messages import InputError
from pneumo_keras.paths import PROJECT_DIRECTORY
from pneumo_keras.reporting.claim_tables import format_claim_list
from pneumo_keras.storage.hashing import compute_hash
from pneumo_keras.studies.pairing import check_paired_notebook
from pneumo_keras.studies.recipe_pin import RecipePin, parse_recipe_pin

if TYPE_CHECKING:
    from pneumo_keras.training import Job

logger = logging.getLogger(__name__)

PATH_PARAMETERS = (
    "data",
    "columns",
    "originals",
    "external",
    "reports",
    "output_directory",
)  # never stored in a report
RUN_PARAMETERS = (*PATH_PARAMETERS, "seeds", "quick", "kind")  # set with dedicated options, not with -p
PIN_FIELDS = {"recipe_version", "definition_checksum", "default_parameters"}
PAPER_FIELDS = ("citation", "short_citation", "url", "method")
CONFIG_FIELDS = {"title", "seconds", "role", "grid", "defaults", "claims", "recipes", *PAPER_FIELDS, *PIN_FIELDS}
ROLES = ("model", "analysis", "summary")


@dataclass(frozen=True)
class Study:
    """A notebook, with the claims and assumptions in `papers/NAME/`.

    Attributes:
        name: The study's name, such as "small-cnn".
        source: The path of the notebook's script, in jupytext's percent format.
    """

    name: str
    source: Path

    # The entry in papers/

    @property
    def paper_directory(self) -> Path:
        """The directory that holds `claims.toml` and the paper's `README.md`."""
        return self.source.parent.parent / "papers" / self.name

    @property
    def config_path(self) -> Path:
        """The path of `claims.toml`."""
        return self.paper_directory / "claims.toml"

    @cached_property
    def config(self) -> dict[str, Any]:
        """The parsed content of `claims.toml`."""
        try:
            return tomllib.loads(self.config_path.read_text(encoding="utf-8-sig"))
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot read {self.config_path}: {error}") from error

    @property
    def title(self) -> str:
        """The title of the study's report."""
        return self.config.get("title", self.name)

    @property
    def paper(self) -> dict[str, str]:
        """The paper's `citation`, `short_citation`, `url` and `method`, as far as `claims.toml` gives them."""
        return {name: str(self.config[name]) for name in PAPER_FIELDS if self.config.get(name)}

    @property
    def role(self) -> str:
        """The role: a "model" trains image models, a "summary" reads other reports, and an "analysis" does neither."""
        return self.config.get("role", "analysis")

    @property
    def grid(self) -> dict[str, list[float]]:
        """The usual values of each parameter that the paper leaves unspecified."""
        return self.config.get("grid", {})

    @property
    def claims(self) -> list[Claim]:
        """The published claims and the goals."""
        default_fields = self.config.get("defaults", {})
        try:
            return [Claim(name, **default_fields | fields) for name, fields in self.config.get("claims", {}).items()]
        except TypeError as error:
            raise InputError(f"A claim in {self.config_path} is malformed: {error}") from error

    @property
    def published(self) -> str:
        """A short Markdown list of the claims and goals. `Report.judge` shows the full table."""
        return format_claim_list(self.claims)

    @property
    def assumptions(self) -> str:
        """The paper's `README.md` without its title: the citation, assumptions and contradictions."""
        text = (self.paper_directory / "README.md").read_text(encoding="utf-8")
        body = text.partition("\n")[2]
        return re.sub(r"^## ", "### ", body, flags=re.MULTILINE)

    def validate(self) -> None:
        """Raise `InputError` if `claims.toml` is malformed or the paired notebook has an edit that would not run."""
        if unknown_fields := self.config.keys() - CONFIG_FIELDS:
            raise InputError(f"{self.config_path} has an unknown field, '{min(unknown_fields)}'. See the changelog.")
        if self.role not in ROLES:
            raise InputError(f"The role of {self.name} must be one of {', '.join(ROLES)}, not '{self.role}'.")
        _ = self.claims  # parsing validates them
        check_paired_notebook(self.source)
        if self.is_source_edited:
            logger.warning(self.describe_source_edit())
        elif "recipes" in self.config and not self.is_pinned:
            logger.warning(f"[recipes] in {self.config_path} is ignored. Replace it with:\n{self.format_pin()}")

    # The notebook

    def read_notebook(self) -> NotebookNode:
        """Read the script as a notebook."""
        return jupytext.read(self.source)

    @cached_property
    def _cells(self) -> list[NotebookNode]:
        return self.read_notebook().cells

    def get_cell_sources(self, tag: str) -> list[str]:
        """Return the source of each cell that has `tag`."""
        return [cell.source for cell in self._cells if tag in cell.metadata.get("tags", ())]

    @cached_property
    def _parameter_module(self) -> ModuleType:
        module = ModuleType("parameters")
        exec("\n".join(self.get_cell_sources("parameters")), vars(module))
        return module

    @property
    def defaults(self) -> dict[str, Any]:
        """The default of each parameter, from the cell tagged `parameters`."""
        return {name: value for name, value in vars(self._parameter_module).items() if not name.startswith("_")}

    @property
    def training_defaults(self) -> dict[str, Any]:
        """The defaults of the parameters that `-p` sets."""
        return {name: value for name, value in self.defaults.items() if name not in RUN_PARAMETERS}

    def get_parameter_type(self, name: str) -> Any:
        """Return a parameter's annotation or, if it has none, the type of its default."""
        return inspect.get_annotations(self._parameter_module).get(name, type(self.defaults[name]))

    def select_overrides(self, parameters: Mapping[str, Any]) -> dict[str, Any]:
        """Return the training parameters in `parameters` that differ from their defaults."""
        return {
            name: value
            for name, value in parameters.items()
            if name not in RUN_PARAMETERS and value != self.defaults.get(name)
        }

    def load_definitions(self, **parameters: Any) -> dict[str, Any]:
        """Execute the cells tagged `definition` and return their namespace. `data` defaults to "demo"."""
        if unknown_names := set(parameters) - set(self.defaults):
            raise InputError(f"{self.name} has no parameter {', '.join(sorted(unknown_names))}.")
        namespace = {"__name__": "__main__", **self.defaults, "data": "demo", **parameters}
        code = compile("\n".join(self.get_cell_sources("definition")), f"<definitions of {self.source.name}>", "exec")
        exec(code, namespace)
        return namespace

    def build_jobs(self, **parameters: Any) -> list["Job"]:
        """Return the jobs that the notebook defines with `parameters`. Only a model study has any."""
        definitions = self.load_definitions(**parameters)
        return definitions["make_jobs"](definitions["dataset"]) if self.role == "model" else []

    @property
    def definition_checksum(self) -> str:
        """The checksum of the text of the cells tagged `definition`."""
        return compute_hash(self.get_cell_sources("definition"))

    @property
    def source_checksum(self) -> str:
        """The checksum of the definition cells and the training defaults."""
        return compute_hash(self.definition_checksum, repr(self.training_defaults))

    # The pinned recipe

    @cached_property
    def _pin_candidates(self) -> list["Study"]:
        """This study, followed by the packaged one if this is a copy of it."""
        packaged_source = find_study_scripts(PROJECT_DIRECTORY).get(self.name, self.source)
        return [self] if packaged_source == self.source else [self, Study(self.name, packaged_source)]

    @cached_property
    def _pin(self) -> RecipePin | None:
        for study in self._pin_candidates:
            if pin := parse_recipe_pin(study.config):
                return pin
        return None

    @property
    def is_pinned(self) -> bool:
        """Whether the claims are judged by one recipe, so that a run of any other is `edited`."""
        return self._pin is not None

    @property
    def recipe_version(self) -> int | str:
        """The pinned recipe version or, without a pin, the source checksum."""
        return self._pin.recipe_version if self._pin else self.source_checksum

    @cached_property
    def pinned_study(self) -> "Study | None":
        """The study whose definition cells have the pinned checksum: this one, its packaged original, or None."""
        checksum = self._pin.definition_checksum if self._pin else None
        return next((study for study in self._pin_candidates if study.definition_checksum == checksum), None)

    @property
    def pinned_defaults(self) -> dict[str, Any]:
        """The training defaults of the pinned recipe, even if the parameters cell has since been edited."""
        defaults = (self.pinned_study or self).training_defaults
        if self._pin is None or self._pin.default_parameters is None:
            return defaults
        return {name: self._pin.default_parameters.get(name) for name in defaults}

    @property
    def is_source_edited(self) -> bool:
        """Whether the definition cells differ from the pinned ones."""
        return self.is_pinned and self.pinned_study != self

    def format_pin(self) -> str:
        """Return the lines of `claims.toml` that pin the current source."""
        version = self._pin.recipe_version if self._pin else 1
        return RecipePin(version, self.definition_checksum, self.training_defaults).format_toml()

    def describe_source_edit(self) -> str:
        """Return the message for definition cells that differ from the pinned ones."""
        return (
            f"The definition cells of {self.source} were edited, so a run of a changed recipe gets no verdicts. "
            f'Undo the edit, or set definition_checksum = "{self.definition_checksum}" in {self.config_path} '
            "and, unless the edit leaves training unchanged, increase its recipe_version."
        )


def find_study_scripts(root_directory: Path) -> dict[str, Path]:
    """Return the scripts in `root_directory/notebooks` by study name: `02_small_cnn.py` is "small-cnn"."""
    paths = sorted(root_directory.glob("notebooks/[0-9][0-9]_*.py"))
    return {path.stem[3:].replace("_", "-"): path for path in paths}
