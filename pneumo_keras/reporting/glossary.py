"""The glossary. Each page defines the terms that it uses, so that it can be shared without the others."""

import re
import tomllib
from importlib.resources import files
from typing import NamedTuple

from bs4 import BeautifulSoup

from pneumo_keras.evaluation.intervals import MIN_SEEDS

UNLINKED_ELEMENTS = {"a", "h1", "h2", "h3", "h4", "pre", "summary", "style", "svg"}


class Term(NamedTuple):
    """One entry of `glossary.toml`."""

    name: str
    group: str
    pattern: re.Pattern[str]
    definition: str

    @property
    def anchor(self) -> str:
        """The id of the term's definition."""
        return "term-" + re.sub(r"\W+", "-", self.name.lower())


def _read_terms() -> list[Term]:
    text = files("pneumo_keras.reporting").joinpath("templates/glossary.toml").read_text(encoding="utf-8")
    terms = []
    for group, entries in tomllib.loads(text).items():
        for name, (pattern, definition) in entries.items():
            compiled_pattern = re.compile(rf"\b(?:{pattern})\b", re.IGNORECASE | re.MULTILINE)
            terms.append(Term(name, group, compiled_pattern, definition.format(min_seeds=MIN_SEEDS)))
    return terms


TERMS = _read_terms()


def format_glossary(text: str) -> str:
    """Return the Markdown section that defines the terms in `text`, or an empty string if it uses none."""
    items_by_group: dict[str, list[str]] = {}
    for term in TERMS:
        if term.pattern.search(text):
            items_by_group.setdefault(term.group, []).append(f"- **{term.name}.** {term.definition}\n")
    groups = [f"### {group}\n\n{''.join(items)}" for group, items in items_by_group.items()]
    return "\n".join(["## Glossary\n", *groups]) if groups else ""


def link_terms(content: BeautifulSoup) -> None:
    """Link the first use of each term in `content` to its definition in the last section, the glossary."""
    labels = {label.get_text().removesuffix("."): label for label in content.select("section:last-child li > strong")}
    nodes = [
        node
        for node in content.find_all(string=True)
        if node.strip() and UNLINKED_ELEMENTS.isdisjoint(parent.name for parent in node.parents)
        if not node.find_parent(id="glossary")
    ]
    for term in TERMS:
        if term.name not in labels:
            continue
        labels[term.name]["id"] = term.anchor
        for index, node in enumerate(nodes):
            if match := term.pattern.search(node):
                attributes = {"class": "term", "href": f"#{term.anchor}", "title": term.definition}
                link = content.new_tag("a", attrs=attributes, string=match[0])
                before = content.new_string(node[: match.start()])
                after = content.new_string(node[match.end() :])
                node.replace_with(before, link, after)
                nodes[index : index + 1] = [before, after]
                break
