"""The guard of this process's watched functions. The first call of one imports this module."""

import os

import torch

from ... import in_shadow
from ..._adapters.loop.watched_calls import WatchedCalls
from ..._utils.user_code import origin_of
from .. import VARIABLE
from ..run.variable import options_in
from .request import PathOutcome, Progress, WatchRequest

watched_calls = WatchedCalls(options_in(os.environ.get(VARIABLE, "")))
_called_paths: set[str] = set()


def report_call(request: WatchRequest, path: str) -> None:
    """Tell the command of a function's first call. A call in a replay or in compiled code does not count."""
    if torch.compiler.is_compiling() or path in _called_paths or in_shadow():
        return
    _called_paths.add(path)
    request.report(path, PathOutcome(Progress.CALLED))


def hide_guard_frames(error: BaseException) -> None:
    """Take the frames between a wrapper and its function out of a traceback. An error of the guard's keeps them."""
    wrapper_entry = error.__traceback__
    entry = wrapper_entry
    while entry and origin_of(entry.tb_frame.f_code.co_filename) in ("guard", "torch"):
        entry = entry.tb_next
    if wrapper_entry and entry and origin_of(entry.tb_frame.f_code.co_filename) != "python":
        wrapper_entry.tb_next = entry
