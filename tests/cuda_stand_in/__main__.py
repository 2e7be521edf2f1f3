"""Runs Python with the stand-in in place: ``python -m tests.cuda_stand_in <arguments for python>``."""

import os
import sys

from . import activation, build

try:
    environment = activation.environment(build.library())
except build.CannotBuild as error:
    sys.exit(f"There is no CUDA stand-in here: {error}")
os.execve(sys.executable, [sys.executable, *sys.argv[1:]], environment)
