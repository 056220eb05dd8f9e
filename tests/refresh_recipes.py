"""Update the checksum and default parameters in the claims.toml of the named studies, or of all pinned studies."""

import re
import sys

from pneumo_keras.studies import find_study, list_studies

PIN_PATTERN = re.compile(r"recipe_version = .*\n.*\n\n\[default_parameters\](\n.+)*")


def update_pin(study):
    """Rewrite the recipe pin of `study` to match its source."""
    text = study.config_path.read_text(encoding="utf-8")
    previous_pin = PIN_PATTERN.search(text)[0]
    if previous_pin != study.format_pin():
        study.config_path.write_text(text.replace(previous_pin, study.format_pin()), encoding="utf-8")
        print(f"{study.config_path}: updated. If the edit changes what is trained, increase recipe_version there.")


if __name__ == "__main__":
    for study in map(find_study, sys.argv[1:] or list_studies()):
        if study.is_pinned:
            update_pin(study)
