"""Runs cases of the zoo, and prints a line of JSON for each case and format."""

import argparse
import dataclasses
import json
import logging
import sys

import torch

from tests.zoo import ALL, FORMATS, HEALTHY
from tests.zoo.running import evaluate


def main():
    parser = argparse.ArgumentParser("python -m tests.zoo", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="the default is all")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if unknown := set(args.names) - set(ALL):
        parser.error(f"{', '.join(unknown)} is not one of {', '.join(ALL)}")
    torch.set_num_threads(1)
    logging.disable(logging.INFO)
    failed = False
    for name in args.names or ALL:
        for format in FORMATS if name in HEALTHY else [None]:
            row = evaluate(name, format, args.device, args.seed)
            print(json.dumps(dataclasses.asdict(row)), flush=True)
            failed |= bool(row.problems)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
