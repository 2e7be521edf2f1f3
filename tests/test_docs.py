import re
import runpy
import sys
from pathlib import Path

import pytest
import torch

import lightning_precision_guard
from tests.conftest import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def samples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", filter(samples, PAGES), ids=lambda page: page.name)
def test_samples_run(page, monkeypatch):
    """The samples hold their own assertions."""
    script = Path("sample.py").resolve()
    script.write_text("\n\n".join(samples(page)), encoding="utf-8")
    monkeypatch.setattr(sys, "argv", [script.name])
    torch.manual_seed(0)
    names = runpy.run_path(str(script), run_name="__main__")
    assert any(not name.startswith("__") for name in names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("name", lightning_precision_guard.__all__)
def test_public_name_exists_and_is_documented(name):
    assert getattr(lightning_precision_guard, name).__doc__
    assert f"`{name}" in (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
