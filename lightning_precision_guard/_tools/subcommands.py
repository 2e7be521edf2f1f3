"""The arguments of ``precision-guard demo`` and ``precision-guard compare``. Importing this needs no torch."""

import argparse
from pathlib import Path
from typing import Any


def add_demo(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "demo",
        help="watch TF32 harm a small model, and the guard find and fix it",
        description="Train a small model in FP32, under TF32, with one line marked, and with the guard's own fix. "
        "It uses real TF32 where the device has it, and the emulator elsewhere.",
    )
    parser.add_argument("--plot", type=Path, metavar="FILE.png", help="plot the unmarked TF32 run (needs matplotlib)")
    parser.set_defaults(run=_demo)


def add_compare(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "compare",
        help="is TF32 worth it? train under each policy and compare speed and metrics",
        description="Train under each policy from the same seeds, and print one table. The exit code is 1 if a run "
        "failed.",
        epilog="Other options go to the config (--model.lr=0.01) or to the factory's arguments (--folder=data). "
        "--trainer.NAME=VALUE works for both.",
        allow_abbrev=False,  # --model and --data are the user's, and must not be read as --model-class.
    )
    add = parser.add_argument
    add("source", help="a LightningCLI config (config.yaml), or a factory (file.py:function, package.module:function)")
    add("--policies", nargs="+", default=["fp32", "tf32", "medium"], metavar="NAME", help="default: fp32 tf32 medium")
    add("--seeds", type=int, default=3, metavar="N", help="runs per policy (default: 3)")
    add("--max-steps", type=int, metavar="N", help="length of each run (default: the config's, or else 300)")
    add("--emulate", action=argparse.BooleanOptionalAction, help="default: only where the device has no TF32")
    add("--tolerance", type=float, default=0.01, help="relative change that does not matter (default: 0.01)")
    add("--maximize", action="append", default=[], metavar="METRIC", help="higher is better (default: by its name)")
    add("--minimize", action="append", default=[], metavar="METRIC", help="lower is better (default: by its name)")
    add("--model-class", metavar="FILE.py:CLASS", help="the LightningModule, where the config has no class_path")
    add("--data-class", metavar="FILE.py:CLASS", help="the LightningDataModule, where the config has no class_path")
    add("--cli-class", metavar="FILE.py:CLASS", help="your LightningCLI subclass, if it adds or links arguments")
    add("--format", type=str.lower, choices=["table", "csv", "markdown"], default="table", help="default: table")
    add("--output", type=Path, metavar="FILE", help="also save the table, as .csv or .md")
    parser.set_defaults(run=_compare, takes_extra=True)


def _demo(args: argparse.Namespace) -> int:
    from .demo import run_demo

    return run_demo(args.plot)


def _compare(args: argparse.Namespace) -> int:
    from .compare.command import run_compare

    return run_compare(args)
