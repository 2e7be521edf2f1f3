import subprocess
import sys
from pathlib import Path

import pytest

from lightning_precision_guard import Check, Report, __version__
from lightning_precision_guard._tools.main import main

CHECKS = [Check(0, "train", 1.0, 1.0, 0.0)]


def test_help_needs_no_torch():
    code = (
        "import sys; from lightning_precision_guard._tools.main import main\n"
        "commands = [[], ['run'], ['demo'], ['doctor'], ['selftest'], ['compare'], ['report']]\n"
        "codes = [main([*words, '--help']) for words in commands]\n"
        "print(codes, 'torch' in sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert output.count("usage: precision-guard") == 7
    assert output.splitlines()[-1] == "[0, 0, 0, 0, 0, 0, 0] False"


def test_the_package_runs_as_a_module():
    output = subprocess.check_output([sys.executable, "-m", "lightning_precision_guard", "--version"], text=True)
    assert output.strip() == f"precision-guard {__version__}"


def test_no_command_lists_the_commands(capsys):
    assert main([]) == 2
    assert "doctor" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "written", "start"),
    [
        (["logs/precision_report.json"], "logs/precision_report.html", b"<!DOCTYPE"),
        (["logs"], "logs/precision_report.html", b"<!DOCTYPE"),
        (["logs", "-o", "new/[red].html"], "new/[red].html", b"<!DOCTYPE"),
        (["logs", "plot.png"], "plot.png", b"\x89PNG"),
    ],
)
def test_report_writes_a_page_or_a_plot(arguments, written, start, capsys):
    Report(True, CHECKS).save("logs/precision_report.json")
    assert main(["report", *arguments]) == 0
    assert Path(written).read_bytes().startswith(start)
    assert capsys.readouterr().out == f"The result under TF32 differs from FP32.\nWrote {Path(written)}\n"


@pytest.mark.parametrize(("diverged", "checks", "code"), [(False, CHECKS, 0), (True, CHECKS, 1), (False, [], 1)])
def test_report_check_fails_unless_something_was_checked_and_agreed(diverged, checks, code):
    Report(diverged, checks).save("r.json")
    assert main(["report", "r.json", "--check"]) == code
    assert Path("r.html").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["docter"], "invalid choice: 'docter'"),
        (["doctor", "--jsno"], "unrecognized arguments: --jsno"),
        (["report"], "required: FILE"),
        (["report", "[bold]absent.json"], "[bold]absent.json: No such file or directory"),
        (["report", "cut.json"], "cut.json: damaged"),
        (["report", "r.json", "out.pdf"], ".json, .html, .png"),
        (["report", "r.json", "r.json"], "is the report itself"),
        (["report", "r.json", "a.html", "-o", "b.html"], "not allowed with"),
        (["report", "r.json", "-o", "r.json/page.html"], "page.html: Not a directory"),
        (["report", "r.json", "-o", "nosuch://r.png"], "Protocol not known"),
    ],
)
def test_a_users_mistake_is_one_line_and_exit_code_2(arguments, message, capsys):
    Report().save("r.json")
    Path("cut.json").write_text("{")
    assert main(arguments) == 2
    out, err = capsys.readouterr()
    assert (out, len(err.splitlines())) == ("", 1)
    assert message in err


def test_compare_takes_arguments_that_it_does_not_know(capsys):
    assert main(["compare", "absent.yaml", "--model.lr=0.1"]) == 2
    assert "unrecognized" not in capsys.readouterr().err
