import math
import re

import numpy as np
import pytest
import torch

from lightning_precision_guard import Check, Report, precision_state
from lightning_precision_guard._report.plain import FORMAT, to_plain
from lightning_precision_guard._report.report import from_plain

HEAD = {"format": FORMAT, "version": 1}


def test_a_report_survives_a_checkpoint_that_is_loaded_with_weights_only():
    check = Check(np.int64(3), "train", torch.tensor(0.5), np.float64(math.inf), metric_errors={"a": np.float32(0.25)})
    report = Report(np.True_, [check], skipped=[torch.__version__], state=precision_state("cpu"))
    torch.save(to_plain(report), "last.ckpt")
    loaded = from_plain(torch.load("last.ckpt", weights_only=True))
    assert loaded == report
    assert type(loaded.checks[0].loss) is float


def test_plain_data_shares_nothing_with_the_report(report):
    data = to_plain(report)
    data["skipped"].clear()
    data["state"]["flags"].clear()
    assert report.skipped
    assert report.state.flags


def test_unknown_fields_are_ignored_and_missing_optional_ones_defaulted():
    data = {**HEAD, "later": 1, "checks": [{"step": 1, "stage": "train", "loss": 2, "later": []}]}
    assert from_plain(data) == Report(checks=[Check(1, "train", loss=2.0)])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([], "not a precision report"),
        ({"version": 1}, "not a precision report"),
        ({**HEAD, "version": 3}, "version 3, newer than the version 2 that this release reads. Upgrade"),
        ({**HEAD, "version": "1"}, "damaged: version should be a whole number"),
        ({**HEAD, "diverged": "no"}, "diverged should be true or false, and is 'no'"),
        ({**HEAD, "checks": None}, "checks should be a list"),
        ({**HEAD, "checks": [3]}, "checks[0] should be an object"),
        ({**HEAD, "checks": [{"step": 1}]}, "checks[0].stage is missing"),
        ({**HEAD, "checks": [{"step": True, "stage": "train"}]}, "checks[0].step should be a whole number"),
        ({**HEAD, "sites": [{"file": "a.py", "source": ""}]}, "sites[0].line is missing"),
        ({**HEAD, "time_share": "fast"}, "time_share should be a number"),
        ({**HEAD, "time_share": 10**400}, "time_share should be within 64 bits"),
    ],
)
def test_bad_data_is_named(data, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        from_plain(data)


def test_a_state_without_its_flags_is_damaged(report):
    data = to_plain(report)
    del data["state"]["flags"]["conv"]
    with pytest.raises(ValueError, match=r"state\.flags\.conv is missing"):
        from_plain(data)
