"""A report as HTML, with no scripts and nothing to fetch."""

from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined

from .._records import Report
from . import charts, summary

_ROWS_ON_A_PAGE, _ROWS_IN_A_NOTEBOOK = 60, 8


def as_page(report: Report) -> str:
    """A whole document."""
    return _render("page.html", report, _ROWS_ON_A_PAGE, drawn=True)


def as_fragment(report: Report) -> str:
    """One element for a notebook. Its styles reach nothing outside it, and it takes the notebook's text colour."""
    # Charts of a single point, as an audit gives, would only push the culprits out of view.
    return _render("fragment.html", report, _ROWS_IN_A_NOTEBOOK, drawn=len(report.checks) > 1)


@cache
def _templates() -> Environment:
    return Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )


def _render(template: str, report: Report, rows: int, drawn: bool) -> str:
    return (
        _templates()
        .get_template(template)
        .render(
            report=report,
            summary=summary,
            checks=summary.notable(report.checks, rows),
            charts=charts.charts(report) if drawn else [],
            events=charts.numbered_events(report),
            alarm=charts.ALARM,
        )
    )
