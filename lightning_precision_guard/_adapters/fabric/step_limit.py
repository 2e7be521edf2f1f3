"""Applies ``precision-guard run --max-steps`` to a Fabric loop, which can only be stopped by ending the program."""

import math
import multiprocessing
import os
import signal

from ..._monitor.launch import Launch


class StepLimit:
    """The step at which to end the program, counted from the step at which a run starts."""

    def __init__(self) -> None:
        self._launch: Launch | None = None
        self.last_step = math.inf

    def start(self, launch: Launch | None, step: int) -> None:
        self._launch = launch
        self.last_step = step + launch.max_steps if launch and launch.max_steps else math.inf

    def end_program(self) -> None:
        assert self._launch is not None
        self._launch.stop_file.touch()
        if (parent := multiprocessing.parent_process()) and parent.pid:  # It would wait for this child for ever.
            os.kill(parent.pid, signal.SIGTERM)
        raise SystemExit(0)
