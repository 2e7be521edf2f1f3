"""MkDocs hooks."""

import re


def on_page_content(html, **_):
    """Drop the Sphinx roles of docstrings, such as ``:class:``, which Markdown would show as text."""
    return re.sub(r":(?:attr|class|func|meth):(?=<code>)", "", html)
