"""The report as one HTML page that needs no script and no network."""

from importlib.resources import files

from jinja2 import Environment, StrictUndefined

from nextpick.reporting import plots, tables
from nextpick.reporting.report import Report


def render_page(report: Report) -> str:
    """All text is escaped, and only the plots are markup."""
    source = (files("nextpick.reporting") / "page.html").read_text("utf-8")
    template = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True).from_string(source)
    return template.render(report=report, plots=plots, tables=tables)
