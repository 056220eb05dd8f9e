"""The Jinja environment for the files in `templates/`."""

from typing import Any

import jinja2

from pneumo_keras.messages import DISCLAIMER, format_duration
from pneumo_keras.reporting.tables import escape_markdown, format_markdown_table, format_readable_table

_environment = jinja2.Environment(
    loader=jinja2.PackageLoader("pneumo_keras.reporting"),
    autoescape=jinja2.select_autoescape(["html.j2", "svg.j2"]),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
_environment.filters |= {
    "escape_markdown": escape_markdown,
    "markdown_table": format_markdown_table,
    "readable_table": format_readable_table,
    "duration": format_duration,
}
_environment.globals["disclaimer"] = DISCLAIMER


def render_template(template_name: str, **context: Any) -> str:
    """Render a template. HTML is escaped automatically; Markdown templates must apply `escape_markdown`."""
    return _environment.get_template(template_name).render(context)
