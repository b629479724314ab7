"""Self-contained HTML pages: escaped Jinja templates with inline plots."""

import io
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup
from matplotlib.figure import Figure

TEMPLATES = Path(__file__).parent.parent / "templates"


def render(template: Path, **values: Any) -> str:
    """A template may extend `page.html`, which has the blocks `title` and `body`."""
    loader = FileSystemLoader([template.parent, TEMPLATES])
    return (
        Environment(loader=loader, autoescape=True, undefined=StrictUndefined)
        .get_template(template.name)
        .render(values)
    )


def svg(figure: Figure) -> Markup:
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    text = io.StringIO()
    figure.savefig(
        text, format="svg", bbox_inches="tight", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
    )
    return Markup(text.getvalue()[text.getvalue().index("<svg") :])
