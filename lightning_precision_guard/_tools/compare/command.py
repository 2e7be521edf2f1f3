"""``precision-guard compare``."""

import argparse
import sys

from rich.console import Console

from . import compare_policies, tables


def run_compare(args: argparse.Namespace) -> int:
    if args.output:  # Told now, and not after hours of training.
        tables.renderer_for(args.output)
        if not args.output.parent.is_dir():
            raise FileNotFoundError(f"There is no folder {str(args.output.parent)!r} for {args.output.name}.")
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
    if args.format == "csv":
        print(comparison.to_csv(), end="")
        print(comparison.advice, file=sys.stderr)
    elif args.format == "markdown":
        print(comparison.to_markdown(), end="")
    elif sys.stdout.isatty():
        Console().print(tables.as_rich(comparison))
    else:
        print(comparison)
    if args.output:
        comparison.save(args.output)
    return int(any(run.error for run in comparison.runs))
