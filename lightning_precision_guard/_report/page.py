"""A report as HTML, with no scripts and nothing to fetch."""

import uuid

from jinja2 import Environment, PackageLoader, StrictUndefined

from .._utils.user_code import is_installed
from . import summary
from .precision_state import state_rows
from .records import ReportData

_ROWS_ON_A_PAGE = 60
_ROWS_IN_A_NOTEBOOK = 8
_TEMPLATES = Environment(
    loader=PackageLoader(__package__), autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
)


def as_page(report: ReportData) -> str:
    """Render a whole document. The same report gives the same text."""
    return _render("page.html", report, _ROWS_ON_A_PAGE, _svg(report, "page") if report.checks else "")


def as_fragment(report: ReportData) -> str:
    """Render one element for a notebook. Its styles and ids are its own, and it takes the notebook's text colour."""
    # Charts of a single point, as an audit gives, would only push the culprits out of view.
    svg = _svg(report, uuid.uuid4().hex) if len(report.checks) > 1 else ""
    return _render("fragment.html", report, _ROWS_IN_A_NOTEBOOK, svg)


def _svg(report: ReportData, salt: str) -> str:
    from .charts import as_svg

    return as_svg(report, salt)


def _render(template: str, report: ReportData, rows: int, svg: str) -> str:
    markable = [culprit for culprit in report.culprits if culprit.target or not is_installed(culprit.file)]
    # A report's message already has the fix that was measured.
    fix = summary.suggested_fix(markable) if markable and not report.message else ""
    checks = summary.notable(report.checks, rows)
    page = _TEMPLATES.get_template(template)
    return page.render(
        report=report, summary=summary, state_rows=state_rows, checks=checks, svg=svg, markable=markable, fix=fix
    )
