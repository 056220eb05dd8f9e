"""Copy the scoreboard's table of papers and its plot of seeds into the README, between its two marker comments."""

import re

from pneumo_keras.paths import PROJECT_DIRECTORY, REFERENCE_REPORTS_DIRECTORY

README_PATH = PROJECT_DIRECTORY / "README.md"


def insert_results(readme):
    """Return the text `readme` with the current excerpt of the scoreboard."""
    scoreboard = (REFERENCE_REPORTS_DIRECTORY / "README.md").read_text(encoding="utf-8")
    excerpt = scoreboard[scoreboard.index("| Paper |") : scoreboard.index("\n## ") + 1]
    excerpt = re.sub(r"\]\((?!<)", "](reports/", excerpt)  # a paper's URL is in angle brackets
    excerpt = excerpt.replace("| Verdict |", "| [Verdict](reports/README.md#glossary) |").replace("Figure 1. ", "")
    return re.sub(r"(?<=<!-- scoreboard -->\n).*(?=<!-- end -->)", lambda _: excerpt, readme, flags=re.DOTALL)


if __name__ == "__main__":
    README_PATH.write_text(insert_results(README_PATH.read_text(encoding="utf-8")), encoding="utf-8")
