"""The ``precision-guard`` command. Each subcommand imports what it needs when it runs, so help needs no torch."""

import argparse
import os
import posixpath
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn, TypeAlias

from .. import __version__
from .._utils.io import is_folder, is_url

_PROGRAM = "precision-guard"
_CHECK_HELP = "exit with 1 if it diverged, nothing was checked, or a training loss was left unchecked"
_USER_ERROR = 2
_INTERRUPTED = 130
_BROKEN_PIPE = 141


class _Parser(argparse.ArgumentParser):
    """An argument parser that reports an error in one line."""

    def error(self, message: str) -> NoReturn:
        self.exit(_USER_ERROR, f"{self.prog}: error: {message} (see {self.prog} --help)\n")


_Subparsers: TypeAlias = "argparse._SubParsersAction[_Parser]"


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit code."""
    parser = _parser()
    try:
        args, extra = parser.parse_known_args(argv)
        if extra and not args.takes_extra:
            parser.error(f"unrecognized arguments: {' '.join(extra)}")
    except SystemExit as request:
        return int(request.code or 0)
    if args.run is None:
        parser.print_help(sys.stderr)
        return _USER_ERROR
    args.extra = extra
    try:
        code: int = args.run(args)
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader has closed the pipe, as `head` does. Python would fail again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _BROKEN_PIPE
    except (ValueError, OSError, ModuleNotFoundError) as error:
        print(f"{_PROGRAM}: error: {_one_line(error)}", file=sys.stderr)
        return _USER_ERROR
    except KeyboardInterrupt:
        return _INTERRUPTED
    return code


def _one_line(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename and error.strerror:
        return f"{error.filename}: {error.strerror}"
    return " ".join(filter(None, map(str.strip, str(error).splitlines()))) or type(error).__name__


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog=_PROGRAM,
        description="Is TF32 on, is it safe here, and is it worth it?",
        epilog="Exit codes: 0 done; 1 a check or a run failed; 2 a bad argument, file or import.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"{_PROGRAM} {__version__}")
    parser.set_defaults(run=None, takes_extra=False)
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND")
    for add in (_add_run, _add_demo, _add_doctor, _add_selftest, _add_compare, _add_report):
        add(subparsers)
    return parser


def _add_run(subparsers: _Subparsers) -> None:
    parser = subparsers.add_parser(
        "run",
        help="run a script with a guard on each Trainer and Fabric that it builds",
        usage=f"{_PROGRAM} run [OPTIONS] (SCRIPT | -m MODULE) [ARGS ...]",
        description="Run a program unedited, with a guard on each Trainer and Fabric that it builds, and sum up what "
        "they found. A guard that the program has itself wins. If the program fails, the exit code is its own.",
        epilog="The variable PRECISION_GUARD takes all other options of the guard, such as loss_tolerance=0.05.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--policy", metavar="P", help="auto, tf32-train, tf32, fp32, medium or inherit (default: inherit)")
    add("--emulate", action="store_const", const="true", help="make this device round like a GPU that has TF32")
    add("--on-divergence", metavar="R", help="auto, warn, raise, pin or fallback (default: auto; with --emulate, warn)")
    add(
        "--watch",
        action="append",
        default=[],
        metavar="DOTTED.PATH",
        help="in a program with no Trainer or Fabric, check the calls of this function or method, which returns the "
        "loss or calls backward; may be repeated",
    )
    add("--max-steps", type=int, metavar="N", help="end each fit after N steps, and the program in a loop of its own")
    add("--check", action="store_true", help=_CHECK_HELP)
    add("--report", metavar="FILE", help="save the report here (default: precision_report.json, if it diverged)")
    add("-m", dest="is_module", action="store_true", help="run a module, as python -m does")
    add("program", nargs=argparse.REMAINDER, metavar="SCRIPT", help="a script or a command, and then its own arguments")
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> int:
    words = args.program[1:] if args.program[:1] == ["--"] else args.program
    if not words:
        raise ValueError(f"Name a script, as in `{_PROGRAM} run train.py`, or a module after -m.")
    from .run import run_program

    flags = {name: value for name in ("policy", "emulate", "on_divergence") if (value := vars(args)[name]) is not None}
    return run_program(
        words,
        is_module=args.is_module,
        flags=flags,
        watch=args.watch,
        max_steps=args.max_steps,
        check=args.check,
        report_file=args.report,
    )


def _add_demo(subparsers: _Subparsers) -> None:
    parser = subparsers.add_parser(
        "demo",
        help="watch TF32 harm a small model, and the guard find and fix it",
        description="Train a small model in FP32, under TF32, with one line marked, and with the guard's own fix. "
        "It uses real TF32 where the device has it, and the emulator elsewhere.",
    )
    parser.add_argument("--plot", type=Path, metavar="FILE.png", help="plot the unmarked TF32 run")
    parser.set_defaults(run=_demo)


def _demo(args: argparse.Namespace) -> int:
    from .demo import run_demo

    return run_demo(args.plot)


def _add_doctor(subparsers: _Subparsers) -> None:
    parser = subparsers.add_parser(
        "doctor",
        help="is TF32 on? read the flags and the environment, and probe each device",
        description="Say whether TF32 is on, from the flags, the environment and a numeric probe of each device.",
    )
    parser.add_argument(
        "--import",
        dest="modules",
        action="append",
        default=[],
        metavar="MODULE",
        help="first import this module (or file.py), and name each line that changes a flag; may be repeated",
    )
    parser.add_argument("--json", action="store_true", help="print JSON, for scripts")
    parser.add_argument("--check", action="store_true", help="exit with 1 if there is a warning")
    parser.set_defaults(run=_doctor)


def _doctor(args: argparse.Namespace) -> int:
    from .doctor import run_doctor

    return run_doctor(args.modules, as_json=args.json, check=args.check)


def _add_selftest(subparsers: _Subparsers) -> None:
    parser = subparsers.add_parser(
        "selftest",
        help="does the guard work on this device? test it, and print a table for a bug report",
        description="Test the probe, strict regions, the shadow and the demo's cure on one device, in under a minute. "
        "A GPU that has TF32 is also timed, and any other device uses the emulator. The exit code is 1 if a test "
        "failed.",
    )
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: the current CUDA device, or else the CPU)")
    parser.add_argument("--json", action="store_true", help="print JSON, for scripts")
    parser.set_defaults(run=_selftest)


def _selftest(args: argparse.Namespace) -> int:
    from .selftest import run_selftest

    return run_selftest(args.device, as_json=args.json)


def _add_compare(subparsers: _Subparsers) -> None:
    parser = subparsers.add_parser(
        "compare",
        help="which precision is worth it? train in FP32, TF32 or 16 bits, and compare speed and metrics",
        description="Train under each policy from the same seeds, print one table, and recommend the fastest that is "
        "as good as FP32, as a config to paste. The exit code is 1 if a run failed.",
        epilog="Other options go to the config (--model.lr=0.01) or to the factory's arguments (--folder=data). "
        "--trainer.NAME=VALUE works for both.",
        allow_abbrev=False,  # --model and --data are the user's, and must not be read as --model-class.
    )
    add = parser.add_argument
    add("source", help="a LightningCLI config (config.yaml), or a factory (file.py:function, package.module:function)")
    add(
        "--policies",
        nargs="+",
        default=["fp32", "tf32", "medium"],
        metavar="NAME",
        help="of fp32, tf32, medium, tf32-train, bf16-mixed and 16-mixed. The last three run with and without the pins "
        "that the guard finds; NAME+pins or NAME+nopins runs one way (default: fp32 tf32 medium)",
    )
    add("--seeds", type=int, default=3, metavar="N", help="runs per policy (default: 3)")
    add("--max-steps", type=int, metavar="N", help="length of each run (default: the config's, or else 300)")
    add("--emulate", action=argparse.BooleanOptionalAction, help="default: for TF32, where the device has none")
    add("--tolerance", type=float, default=0.01, help="relative change that does not matter (default: 0.01)")
    add("--maximize", action="append", default=[], metavar="METRIC", help="higher is better (default: by its name)")
    add("--minimize", action="append", default=[], metavar="METRIC", help="lower is better (default: by its name)")
    add("--model-class", metavar="FILE.py:CLASS", help="the LightningModule, where the config has no class_path")
    add("--data-class", metavar="FILE.py:CLASS", help="the LightningDataModule, where the config has no class_path")
    add("--cli-class", metavar="FILE.py:CLASS", help="your LightningCLI subclass, if it adds or links arguments")
    add("--format", type=str.lower, choices=["table", "csv", "markdown"], default="table", help="default: table")
    add("--output", type=Path, metavar="FILE", help="also save the table, as .csv or .md")
    add(
        "--save-pins",
        type=Path,
        metavar="FILE.json",
        help="where the recommended pins go (default: precision_pins.json, beside --output or in the working folder)",
    )
    parser.set_defaults(run=_compare, takes_extra=True)


def _compare(args: argparse.Namespace) -> int:
    from .compare import compare_policies, delivery

    delivery.check_targets(args.output, args.save_pins)
    length = {} if args.max_steps is None else {"max_steps": args.max_steps}
    if length and args.max_steps < 1:
        raise ValueError(f"--max-steps={args.max_steps} is not valid. Give 1 or more.")
    comparison = compare_policies(
        args.source,
        [name for word in args.policies for name in word.split(",") if name],
        args.seeds,
        emulate=args.emulate,
        tolerance=args.tolerance,
        higher_is_better={**dict.fromkeys(args.maximize, True), **dict.fromkeys(args.minimize, False)},
        overrides=getattr(args, "extra", ()),
        model_class=args.model_class,
        data_class=args.data_class,
        cli_class=args.cli_class,
        **length,
    )
    delivery.deliver(comparison, args.format, args.output, args.save_pins)
    return int(any(run.error for run in comparison.runs))


def _add_report(subparsers: _Subparsers) -> None:
    parser = subparsers.add_parser(
        "report",
        help="turn a saved report into a page or a plot",
        description="Turn a report saved as JSON into one self-contained page (.html) or a plot (.png). "
        "FILE and OUT may be URLs, such as s3://bucket/logs.",
    )
    parser.add_argument(
        "file", type=_path_or_url, metavar="FILE", help="the report, or a folder with precision_report.json"
    )
    output = parser.add_mutually_exclusive_group()
    output.add_argument("out", nargs="?", type=_path_or_url, metavar="OUT", help="the same as --output")
    output.add_argument("-o", "--output", type=_path_or_url, metavar="OUT", help="default: FILE with the suffix .html")
    parser.add_argument("--check", action="store_true", help=_CHECK_HELP)
    parser.set_defaults(run=_report)


def _path_or_url(text: str) -> str:
    return text if is_url(text) else str(Path(text))


def _report(args: argparse.Namespace) -> int:
    from .._report.files import REPORT_FILE
    from .._report.report import Report
    from .._report.summary import passes, verdict

    source = _path_or_url(posixpath.join(args.file, REPORT_FILE)) if is_folder(args.file) else args.file
    report = Report.load(source)
    target = args.output or args.out or f"{os.path.splitext(source)[0]}.html"
    is_same_file = os.path.exists(source) and os.path.exists(target) and os.path.samefile(source, target)
    if target == source or is_same_file:
        raise ValueError(f"{target} is the report itself. Name another file with --output.")
    report.save(target)
    print(f"{verdict(report)}\nWrote {target}")
    return int(args.check and not passes(report))
