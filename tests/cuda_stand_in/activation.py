"""Puts the stand-in in place at the moment when a process imports torch."""

import ctypes
import importlib.util
import os
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path

VARIABLE = "CUDA_STAND_IN_LIBRARY"
_library: str | None = None


def environment(library: Path) -> dict[str, str]:
    """The environment in which Python, and any Python that it starts, has the stand-in."""
    here = Path(__file__).parent
    path = [str(here / "startup"), str(here.parents[1]), os.environ.get("PYTHONPATH")]
    return {**os.environ, VARIABLE: str(library), "PYTHONPATH": os.pathsep.join(filter(None, path))}


def arm() -> None:
    global _library
    if _library := os.environ.get(VARIABLE):
        sys.meta_path.insert(0, _AroundImport("torch", native, _install))


def is_armed() -> bool:
    return bool(_library)


@cache
def native() -> ctypes.PyDLL:
    """The compiled half."""
    if not _library:
        raise RuntimeError("This needs the CUDA stand-in. Start Python with `python -m tests.cuda_stand_in`.")
    library = ctypes.PyDLL(_library)
    library.memory_ledger.restype = ctypes.c_void_p
    library.draw_seed.restype = library.wait_count.restype = ctypes.c_int64
    library.rnn_allows_tf32.restype = library.try_resize_storage.restype = ctypes.c_bool
    library.try_resize_storage.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    library.queue_work.restype = None
    return library


def _install() -> None:
    from . import attention, cells, device, memory, nccl, rnn, streams

    for part in (device, memory, streams, attention, cells, rnn, nccl):
        part.install()
    for part in (memory, streams, attention, rnn):
        # These use ctypes, which a replay refuses in the user's code. They stand for torch's, so they pass for that.
        part.__file__ = sys.modules["torch"].__file__
    native().adopt_host_kernels()


class _AroundImport:
    """A finder that calls one function before a module is run, and another after."""

    def __init__(self, name: str, before: Callable[[], object], after: Callable[[], None]) -> None:
        self.name, self.before, self.after = name, before, after
        self.searching = False

    def find_spec(self, name, path=None, target=None):
        if name != self.name or self.searching:
            return None
        self.searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.searching = False
        if spec:
            spec.loader.exec_module = self._around(spec.loader.exec_module)
        return spec

    def _around(self, run):
        def exec_module(module):
            self.before()
            run(module)
            self.after()

        return exec_module
