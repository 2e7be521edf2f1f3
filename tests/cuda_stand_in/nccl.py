"""An "nccl" back end for a world of one rank, in which every collective is a copy or nothing."""

from types import SimpleNamespace

import torch


def install() -> None:
    pass
