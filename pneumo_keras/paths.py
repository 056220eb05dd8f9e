"""Locations of the files that ship with the package."""

from pathlib import Path

PACKAGE_DIRECTORY = Path(__file__).parent
# A wheel has notebooks/, papers/ and reports/ inside the package. A checkout has them beside it.
PROJECT_DIRECTORY = PACKAGE_DIRECTORY if (PACKAGE_DIRECTORY / "notebooks").is_dir() else PACKAGE_DIRECTORY.parent
REFERENCE_REPORTS_DIRECTORY = PROJECT_DIRECTORY / "reports"
