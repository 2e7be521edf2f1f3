"""Compiles ``native/`` against the installed torch, once for each version of the two."""

import hashlib
import importlib.metadata
import importlib.util
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
SOURCES = Path(__file__).with_name("native")
CACHE = ROOT / "build" / "cuda-stand-in"
TORCH_RELEASE = "2.13"
FLAGS = ["-std=c++20", "-O1", "-shared", "-fPIC", "-fvisibility-inlines-hidden"]


class CannotBuild(Exception):
    """Says why this machine cannot have the stand-in."""


def library() -> Path:
    """Returns the compiled library, and builds it first if need be."""
    torch = _torch_folder()
    digest = hashlib.sha256(repr((torch, importlib.metadata.version("torch"), FLAGS)).encode())
    for source in sorted(SOURCES.iterdir()):
        digest.update(source.read_bytes())
    path = CACHE / f"{digest.hexdigest()[:16]}.so"
    if not path.exists():
        import fcntl  # Not on Windows.

        CACHE.mkdir(parents=True, exist_ok=True)
        with (CACHE / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not path.exists():
                _compile(torch, path)
    return path


def _torch_folder() -> Path:
    if sys.platform != "linux":
        raise CannotBuild("it needs Linux")
    if not (spec := importlib.util.find_spec("torch")):
        raise CannotBuild("torch is not installed")
    folder, version = Path(spec.origin).parent.resolve(), importlib.metadata.version("torch")
    if any((folder / "lib").glob("libc10_*.so")):
        raise CannotBuild(f"it needs a CPU build of torch, and {version} is built for GPUs")
    if not re.match(rf"{re.escape(TORCH_RELEASE)}\b", version):
        raise CannotBuild(f"it needs torch {TORCH_RELEASE}, and this is {version}")
    return folder


def _compile(torch: Path, path: Path) -> None:
    compiler = os.environ.get("CXX", "g++")
    if not shutil.which(compiler):
        raise CannotBuild(f"it needs a C++ compiler, and {compiler} was not found")
    print("Building the CUDA stand-in, which takes about a minute.", file=sys.stderr, flush=True)
    # As one unit, because nearly all of the time goes into reading torch's headers.
    unit = "".join(f'#include "{source}"\n' for source in sorted(SOURCES.glob("*.cpp")))
    unfinished = path.with_suffix(".partial")
    linking = [f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib", "-lc10", "-ltorch_cpu"]
    command = [compiler, *FLAGS, "-isystem", f"{torch}/include", "-x", "c++", "-", "-o", unfinished, *linking]
    result = subprocess.run(command, input=unit, capture_output=True, text=True)
    if result.returncode:
        raise CannotBuild(f"{compiler} failed:\n{result.stderr}")
    unfinished.replace(path)
