"""Normalize the text of table cells and directory names, and recognize missing values."""

import re
import unicodedata

# Control characters other than whitespace, the soft hyphen, and zero-width and directional marks.
INVISIBLE_PATTERN = re.compile(r"[\x00-\x08\xad\u200b-\u200f\u202a-\u202e\u2060\ufeff]")
MISSING_VALUE_PATTERN = re.compile(
    r"n[./]?a\.?|nan|null|unknown|missing|not (available|known|recorded)|[-\u2013\u2014?.]*"
    r"|<na>|#n/a|#[a-z/0]+[!?]"  # as pandas writes it, and spreadsheet errors such as #REF!
)


def normalize_text(text: str) -> str:
    """Return `text` in lowercase and Unicode form NFKC, without invisible characters and redundant whitespace."""
    text = INVISIBLE_PATTERN.sub("", text)
    return " ".join(unicodedata.normalize("NFKC", text).lower().split())


def is_missing_value(text: str) -> bool:
    """Return whether `text` is empty or a marker such as `NA`, `?` or `#REF!`."""
    return bool(MISSING_VALUE_PATTERN.fullmatch(text.lower()))
