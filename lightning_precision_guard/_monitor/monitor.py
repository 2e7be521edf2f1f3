"""One guard's life across runs. The callback and the plugin are thin shells around it."""

from typing import Any

from .._options import Options
from .._records import Report
from .context import RunContext
from .guard_state import GuardState
from .policy_manager import PolicyManager
from .run import Run
from .scheduler import CheckScheduler
from .spawn import SpawnStateFile


class Monitor:
    """A run begins twice: :meth:`open` sets the policy early, and :meth:`begin` follows once the model is whole."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self._memory = GuardState()
        self._spawn_file = SpawnStateFile()
        self._was_loaded = False
        self.manager: PolicyManager | None = None
        self.run: Run | None = None
        self.shadow: CheckScheduler | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_memory": self.memory, "manager": None, "run": None, "shadow": None}

    @property
    def memory(self) -> GuardState:
        if self.run is None and (state := self._spawn_file.receive()):
            self._memory = GuardState.from_state(state)
            self._memory.report.time_share = state["time_share"]
        return self._memory

    @property
    def report(self) -> Report:
        return self.memory.report

    def open(self) -> None:
        if self.manager is None:
            self.manager = PolicyManager(self.options.policy_at(0), self.options.emulate)

    def begin(
        self,
        host: RunContext,
        stage: str,
        epoch: int,
        step: int,
        strict_stages: tuple[str, ...] = (),
        complete: bool = True,
    ) -> None:
        """Args:
        complete: Whether the host already has all its modules.
        """
        self.open()
        assert self.manager is not None
        model = type(host.modules[0]).__qualname__ if host.modules else None
        starts_over = (stage == "train" and step == 0) or self.memory.model not in (None, model)
        if starts_over and self.memory.report.events and not self._was_loaded:
            self._memory = GuardState()
        self._memory.model, self._was_loaded = model, False
        self.run = Run(self.options, self._memory, self.manager, host, stage, strict_stages)
        self.shadow = CheckScheduler(self.run, self._publish)
        self.run.start(epoch, step, complete)
        self._publish()

    def close(self, completed: bool) -> None:
        """Undo everything. A second call does nothing."""
        manager, shadow = self.manager, self.shadow
        try:
            if manager:
                manager.undo.close()
            if shadow:
                shadow.finish(completed)
        finally:
            self.manager = self.run = self.shadow = None

    def _publish(self) -> None:
        if self._spawn_file.in_child and self.run and self.run.host.ranks.rank == 0:
            self._spawn_file.send({**self._memory.to_state(), "time_share": self._memory.report.time_share})

    def state_dict(self) -> dict[str, Any]:
        return self.memory.to_state()

    def load_state_dict(self, state: dict[str, Any], keep_report: bool = False) -> None:
        """Args:
        keep_report: Hold on to what this guard has seen, as when the best checkpoint of its own fit is tested.
        """
        loaded = GuardState.from_state(state)
        if keep_report and self.memory.report.checks and self.memory.model == loaded.model:
            loaded.report = self._memory.report
        vars(self.memory).update(vars(loaded))
        self._was_loaded = self.run is None
