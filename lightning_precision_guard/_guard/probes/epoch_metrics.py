"""Checks what torchmetrics objects compute from the state of a whole epoch, where that has matmuls."""

from ..._locate.scopes import WorkCount
from ..._replay.step import Call, Position
from ..._strict.modules import is_metric
from .base import Probe, ProbeTools


class EpochMetricsProbe(Probe):
    """Checks the metrics' ``compute`` at the end of each evaluation that was checked, and of some training epochs."""

    def __init__(self, tools: ProbeTools) -> None:
        super().__init__(tools)
        self._precision = tools.precision
        self._steps = tools.steps
        self._cadence = tools.cadence
        self._checker = tools.checker
        self._has_matmuls: dict[str, bool] = {}

    def before_epoch_end(self, stage: str, number: int) -> None:
        is_due = self._cadence.has_checked_evaluation
        self._cadence.has_checked_evaluation = False
        if stage == "train":
            is_due = self._cadence.is_evaluation_due("train metrics", number)
        if not (is_due and self._has_metrics_to_check(stage)):
            return
        ranks = self._ranks_at(f"metrics of {stage}/{number}")
        # The replay calls `compute` on each metric after the step's function, so that has nothing to do.
        call = Call(_do_nothing, compares="metrics", needs_grad=False, title="torchmetrics' compute on a whole epoch")
        position = Position(stage, number, f"{stage} metrics", has_next=False, is_final=True)
        step = self._steps.build_beside_steps(call, position)
        if stage not in self._has_matmuls:
            self._has_matmuls[stage] = self._checker.has_float32_matmuls(step, WorkCount(), ranks)
        if self._has_matmuls[stage]:
            self._checker.check(step, ranks)

    def _has_metrics_to_check(self, stage: str) -> bool:
        precision = self._precision
        rounds = precision.has_shadow and precision.has_tf32_in("epoch_end") and not precision.is_strict(stage)
        modules = (module for root in self._framework.modules for module in root.modules())
        return rounds and self._has_matmuls.get(stage, True) and any(map(is_metric, modules))


def _do_nothing() -> None:
    pass
