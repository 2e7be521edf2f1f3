import io
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import matplotlib
import pytest
from matplotlib.image import imread

from lightning_precision_guard import Check, Report
from lightning_precision_guard._report.charts import as_figure, as_png


def test_the_plot_shows_every_part_of_the_report(report):
    figure = as_figure(report)
    assert [axes.get_title("left").split()[0] for axes in figure.axes] == ["Loss", "Loss", "Gradient", "Metric"]
    assert figure.axes[0].get_legend_handles_labels()[1] == ["under TF32", "in FP32"]
    assert figure.axes[1].get_legend_handles_labels()[1] == ["error", "tolerance", "over tolerance"]
    text = "\n".join(item.get_text() for item in figure.texts)
    expected = [
        "differs from FP32",
        "emulated",
        "step 44",
        "scores.py:48",
        "def vamp_score",
        "not repeatable",
        "x86_64",
    ]
    assert [part for part in expected if part not in text] == []


def test_the_plot_highlights_the_lines_at_fault_and_gives_the_excuses(located):
    texts = as_figure(located).texts
    marked = [item.get_text().split(maxsplit=1) for item in texts if item.get_bbox_patch()]
    assert marked == [[str(site.line), site.source] for site in (*located.sites, located.sites[0])]
    text = "\n".join(item.get_text() for item in texts)
    expected = ["model.py:80, matmul", "3,000 times", "linalg.solve(gram", "98%", "moves it by 45%", "near ties"]
    assert [part for part in expected if part not in text] == []


@pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")
def test_the_users_settings_neither_break_the_plot_nor_change(report):
    assert r"$\bad$" in report.culprits[0].source
    with matplotlib.rc_context({"text.usetex": True, "savefig.facecolor": "black"}):
        image = imread(io.BytesIO(as_png(report)))
        assert matplotlib.rcParams["text.usetex"]
    assert image[0, 0].tolist() == [1, 1, 1, 1]


@pytest.mark.parametrize(("checks", "charts"), [([], 0), ([Check(0, "train", 0.0, 0.0, 0.0)], 2)])
def test_a_report_with_little_to_draw_is_still_a_picture(checks, charts):
    assert len(as_figure(Report(checks=checks)).axes) == charts
    assert imread(io.BytesIO(as_png(Report(checks=checks)))).std() > 0


def test_threads_that_draw_at_once_leave_the_settings_as_they_were(report):
    before = dict(dict.items(matplotlib.rcParams))  # Its own items() would choose a backend.
    with ThreadPoolExecutor(3) as pool:
        assert len(set(pool.map(as_png, [report] * 3))) == 1
    assert dict(dict.items(matplotlib.rcParams)) == before


def test_the_plot_shows_no_folder_of_the_machine(located):
    folder = Path.cwd()
    located.sites = [replace(site, file=str(folder / "model.py")) for site in located.sites]
    located.culprits = [replace(culprit, file=str(folder / "model.py")) for culprit in located.culprits]
    text = "".join(item.get_text().strip() for item in as_figure(located).texts)
    assert "At fault: model.py:80" in text
    assert "Culprit: training_step (model.py:20)" in text
    assert folder.name not in text
