"""The entries of `claims.toml` that pin the one recipe by which a study's claims are judged."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class RecipePin:
    """A recipe version, with the checksum of the definition cells and the parameter defaults that it stands for."""

    recipe_version: int
    definition_checksum: str | None
    default_parameters: Mapping[str, Any] | None  # without those that are None, which TOML cannot represent

    def format_toml(self) -> str:
        """Return the pin as lines of `claims.toml`."""
        lines = [
            f"recipe_version = {self.recipe_version}",
            f'definition_checksum = "{self.definition_checksum}"',
            "",
            "[default_parameters]",
        ]
        for name, value in (self.default_parameters or {}).items():
            if value is not None:
                lines.append(f"{name} = {json.dumps(value)}")
        return "\n".join(lines)


def parse_recipe_pin(config: Mapping[str, Any]) -> RecipePin | None:
    """Return the pin in the parsed content of a `claims.toml`, or None if it has no `recipe_version`."""
    if "recipe_version" not in config:
        return None
    return RecipePin(config["recipe_version"], config.get("definition_checksum"), config.get("default_parameters"))
