"""Applies ``run --max-steps`` to the user's own loop, which only the end of the program can stop."""

import math
import multiprocessing
import os
import signal

from ..launch import Launch


class ProgramStop:
    """The step at which to end the program, counted from the step at which a run starts."""

    def __init__(self) -> None:
        self._launch: Launch | None = None
        self._last_step = math.inf

    def count_from(self, step: int) -> None:
        launch = Launch.current()
        self._launch = launch
        self._last_step = step + launch.max_steps if launch and launch.max_steps else math.inf

    def stop_if_reached(self, step: int) -> None:
        """End the program if the loop has taken its last step."""
        if self._launch is None or step < self._last_step:
            return
        self._launch.stop_file.touch()
        if (parent := multiprocessing.parent_process()) and parent.pid:  # It would wait for this child for ever.
            os.kill(parent.pid, signal.SIGTERM)
        raise SystemExit(0)
