"""Read the sections and code blocks of the manual."""

import re

from pneumo_keras.paths import PROJECT_DIRECTORY


def read_sections(page_name):
    text = (PROJECT_DIRECTORY / "docs" / page_name).read_text(encoding="utf-8")
    return dict(re.findall(r"(?ms)^#{2,3} (.*?)$(.*?)(?=^#{2,3} |\Z)", text))


def extract_code_blocks(markdown):
    return re.findall(r"(?s)```(\w+)\n(.*?)```", markdown)
