"""Measures what the guard costs, as ratios taken side by side, and prints Markdown tables."""

import argparse
import logging
import warnings

import lightning as L
import torch

from benchmarks.measuring import Variant, fit, tf32_hardware
from benchmarks.models import tiny
from benchmarks.suite import BENCHMARKS, Setting
from lightning_precision_guard import PrecisionGuard, precision_state


def print_table(benchmark, setting):
    print(f"\n## {benchmark.__name__}\n\n{benchmark.__doc__}\n", flush=True)
    for index, row in enumerate(benchmark(setting)):
        print("|", " | ".join(map(str, row)), "|", flush=True)
        if index == 0:
            print("|---" * len(row) + "|")


def main(argv=None):
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(BENCHMARKS)}; the default is all")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--effort", type=float, default=1.0, help="scales the number of steps")
    parser.add_argument("--models", nargs="+", choices=Setting.names, default=Setting.names, help="the default is all")
    parser.add_argument("--small", action="store_true", help="use a CPU's model and batch sizes on a GPU too")
    args = parser.parse_args(argv)
    if unknown := set(args.names) - BENCHMARKS.keys():
        parser.error(f"{', '.join(unknown)} is not one of {', '.join(BENCHMARKS)}")
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU")
    has_tf32_gpu = args.device == "cuda" and precision_state("cuda").has_tf32
    if "gpu" in args.names and not has_tf32_gpu:
        parser.error("the GPU table needs --device cuda and a GPU that has TF32")
    hardware = torch.cuda.get_device_name() if args.device == "cuda" else "one CPU thread"
    print(f"{hardware}, torch {torch.__version__}, Lightning {L.__version__}")
    with tf32_hardware():  # A process imports some things at its first step, whoever takes it.
        fit(Variant(tiny, [PrecisionGuard()]), 1, args.device)
    setting = Setting(args.device, args.effort, args.small or args.device == "cpu", tuple(args.models))
    only_by_name = set() if has_tf32_gpu else {"gpu"}
    for name in args.names or [name for name in BENCHMARKS if name not in only_by_name]:
        print_table(BENCHMARKS[name], setting)


if __name__ == "__main__":
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    main()
