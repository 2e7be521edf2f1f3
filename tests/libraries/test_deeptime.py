"""``run --watch`` on deeptime's unedited ``VAMPNet.partial_fit``, whose score TF32 ruins."""

import torch

from tests.libraries.running import SCRIPTS, run_guarded, run_python

SCRIPT = SCRIPTS / "train_deeptime.py"
WATCH = ["--watch", "deeptime.decomposition.deep.VAMPNet.partial_fit"]


def test_the_line_in_the_score_is_named(report_file):
    report = run_guarded(*WATCH, SCRIPT, report_file=report_file)
    assert report.diverged
    assert (report.skipped, report.unchecked) == ([], [])
    assert any(site.file.endswith("_vampnet.py") and "multi_dot" in site.source for site in report.sites)
    assert len(torch.load("scores.pt")) == 40


def test_a_pin_gives_the_scores_of_fp32(report_file):
    run_python(SCRIPT)
    in_fp32 = torch.load("scores.pt")
    report = run_guarded("--on-divergence", "pin", *WATCH, SCRIPT, report_file=report_file)
    assert report.pins
    assert not report.checks[-1].suspicious
    torch.testing.assert_close(torch.load("scores.pt")[-10:], in_fp32[-10:], rtol=0.02, atol=0)
