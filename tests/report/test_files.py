import json
import math
import os
import subprocess
import sys
from pathlib import Path

import pytest

from lightning_precision_guard import Check, Report
from lightning_precision_guard._utils.io import write_atomically


def test_the_stored_first_version_loads(report):
    assert report.diverged
    assert report.emulated
    assert report.checks[5].loss == -1e18
    assert math.isnan(report.checks[6].loss)
    assert report.checks[3].metric_errors == {"val_score": 0.002, "acc": 0.0}
    assert (report.culprits[0].name, report.culprits[0].line) == ("vamp_score", 48)
    assert report.events[1].kind == "pin"
    assert report.state.measured == {"matmul": True, "conv": True, "rnn": None}


def test_json_is_strict_and_gives_non_finite_numbers_back():
    Report(checks=[Check(0, "train", -math.inf, math.inf, metric_errors={"a": math.nan})], message="NaN").save("r.json")
    data = json.loads(Path("r.json").read_text(), parse_constant=pytest.fail)
    assert (data["version"], data["checks"][0]["loss"]) == (1, "-Infinity")
    loaded = Report.load("r.json")
    assert (loaded.checks[0].loss, loaded.checks[0].loss_fp32, loaded.message) == (-math.inf, math.inf, "NaN")
    assert math.isnan(loaded.checks[0].metric_errors["a"])


@pytest.mark.parametrize(("name", "start"), [("a/b/r.JSON", b"{"), ("r.Html", b"<!DOCTYPE"), ("r.PNG", b"\x89PNG")])
def test_the_suffix_chooses_the_format_in_any_case(name, start):
    Report(skipped=["a file name that was not UTF-8: \udcff"]).save(name)
    assert Path(name).read_bytes().startswith(start)


@pytest.mark.parametrize("name", ["new/r.pdf", "new/r"])
def test_an_unknown_suffix_lists_the_known_ones_and_writes_nothing(name):
    with pytest.raises(ValueError, match=rf"'{name}'.*\.json, \.html, \.png"):
        Report().save(name)
    assert os.listdir() == []


@pytest.mark.parametrize("content", [b"", b'{"format": "light', b"\x89PNG\xff", b"{}", b"[" * 100_000], ids=range(5))
def test_a_damaged_or_foreign_file_is_named(content):
    Path("r.json").write_bytes(content)
    with pytest.raises(ValueError, match=r"^r\.json: (damaged|not a precision report)"):
        Report.load("r.json")


def test_a_write_that_fails_halfway_leaves_the_earlier_file():
    resource = pytest.importorskip("resource")
    write_atomically("r.json", b"earlier")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limits[1]))
    try:
        with pytest.raises(OSError, match=r"too large: 'r\.json'"):
            write_atomically("r.json", bytes(2**21))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert os.listdir() == ["r.json"]
    assert Path("r.json").read_bytes() == b"earlier"


def test_the_file_has_the_permissions_of_any_other():
    Path("plain").touch()
    write_atomically("ours", b"")
    assert os.stat("ours").st_mode == os.stat("plain").st_mode


def test_a_url_is_refused_and_not_taken_for_a_folder():
    with pytest.raises(OSError, match="Only local paths"):
        Report().save("memory://logs/r.json")
    assert os.listdir() == []


def test_text_and_page_need_neither_torch_nor_matplotlib(stored):
    code = (
        "import sys; from lightning_precision_guard import Report\n"
        "report = Report.load(sys.argv[1]); report.save('r.html'); repr(report)\n"
        "print({'torch', 'matplotlib'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code, stored], text=True).strip() == "set()"
