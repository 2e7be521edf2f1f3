import json
import math
import os
import subprocess
import sys
from pathlib import Path

import fsspec
import pytest

from lightning_precision_guard import Check, Limit, Report, Site
from lightning_precision_guard._tools.main import main
from lightning_precision_guard._utils.io import read_bytes, write_atomically


@pytest.fixture
def bucket():
    memory = fsspec.filesystem("memory")
    memory.mkdir("/bucket")
    yield "memory://bucket"
    memory.rm("/bucket", recursive=True)


def test_the_stored_first_version_loads(report):
    assert report.diverged
    assert report.emulated
    assert report.checks[5].loss == -1e18
    assert math.isnan(report.checks[6].loss)
    assert report.checks[3].metric_errors == {"val_score": 0.002, "acc": 0.0}
    assert (report.culprits[0].name, report.culprits[0].line) == ("vamp_score", 48)
    assert report.events[1].kind == "pin"
    assert report.state.measured == {"matmul": True, "conv": True, "rnn": None}


def test_the_stored_second_version_loads_and_saves_whole(located):
    assert located.sites[1] == Site("losses.py", 80, "return kernel(x, y).mean()", "call")
    assert located.fast_share == 0.98
    assert located.checks[2].limits == {"val_acc": Limit(0.05), "val_ece": Limit(0.5)}
    assert located.checks[3].limits["gradient"].value == math.inf
    located.save("r.json")
    assert Report.load("r.json") == located


def test_json_is_strict_and_gives_non_finite_numbers_back():
    Report(checks=[Check(0, "train", -math.inf, math.inf, metric_errors={"a": math.nan})], message="NaN").save("r.json")
    data = json.loads(Path("r.json").read_text(), parse_constant=pytest.fail)
    assert (data["version"], data["checks"][0]["loss"]) == (2, "-Infinity")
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


def test_a_file_that_is_written_again_keeps_its_permissions():
    Path("ours").touch(0o600)
    write_atomically("ours", b"new")
    assert os.stat("ours").st_mode & 0o777 == 0o600


def test_a_url_is_written_and_read(bucket):
    Report(message="earlier").save(f"{bucket}/new/r.json")
    Report(message="later").save(f"{bucket}/new/r.json")
    assert Report.load(f"{bucket}/new/r.json") == Report(message="later")
    assert os.listdir() == []
    with pytest.raises(FileNotFoundError, match=f"No such file or directory: '{bucket}/absent.json'"):
        Report.load(f"{bucket}/absent.json")


def test_a_file_url_is_a_local_path():
    Report().save(f"file://{os.getcwd()}/new/r.json")
    assert Report.load("new/r.json") == Report()


def test_an_unknown_protocol_is_an_oserror_and_not_a_folder():
    with pytest.raises(OSError, match=r"^nosuch://logs/r\.json: .*Protocol not known"):
        Report().save("nosuch://logs/r.json")
    assert os.listdir() == []


def test_a_backends_own_error_becomes_an_oserror(bucket, monkeypatch):
    def refuse(*args):
        raise RuntimeError("no credentials")

    monkeypatch.setattr(type(fsspec.filesystem("memory")), "pipe_file", refuse)
    with pytest.raises(OSError, match=r"r\.json: RuntimeError: no credentials"):
        Report().save(f"{bucket}/r.json")


def test_the_command_takes_a_remote_folder(bucket, report, capsys):
    report.save(f"{bucket}/precision_report.json")
    assert main(["report", bucket]) == 0
    assert capsys.readouterr().out.endswith(f"Wrote {bucket}/precision_report.html\n")
    assert read_bytes(f"{bucket}/precision_report.html").startswith(b"<!DOCTYPE")
    assert main(["report", bucket, f"{bucket}/precision_report.json"]) == 2


def test_matplotlib_loads_only_for_a_chart_and_neither_pyplot_nor_torch_ever(stored):
    code = (
        "import sys; from lightning_precision_guard import Report\n"
        "from lightning_precision_guard._tools.main import main\n"
        "report = Report.load(sys.argv[1]); report.save('r.json'); repr(report)\n"
        "assert 'matplotlib' not in sys.modules\n"
        "import matplotlib; before = dict(dict.items(matplotlib.rcParams))\n"
        "assert main(['report', 'r.json']) == main(['report', 'r.json', 'r.png']) == 0\n"
        "assert dict(dict.items(matplotlib.rcParams)) == before\n"
        "assert not {'torch', 'matplotlib.pyplot'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, stored], check=True)
