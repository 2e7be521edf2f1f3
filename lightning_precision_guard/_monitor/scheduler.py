"""When to check, and the verdict that all ranks share."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from .. import _flags
from .._check.divergence import Divergence, investigate
from .._check.measurement import Measurement
from .._check.verdict import ErrorHistory, Tolerances
from .._records import Check
from .._replay.replayer import Adjustments
from .._replay.signals import signals_deferred
from .._replay.step import Step
from .._utils.distributed import Aborted, RankGroup
from .._utils.errors import PrecisionDivergenceError, describe_error, is_out_of_memory
from .context import format_name
from .cost import Cost, giving_memory_back
from .finite import FiniteWatch
from .handler import DivergenceHandler
from .run import Run

_DENSE_UNTIL, _SPARSE_EVERY = 256, 500
_FOLLOW_UPS = 2
_MOST_DIAGNOSES = 3
_MOST_STREAMS = 64


def is_scheduled(step: int, every: int | str) -> bool:
    """Faults grow as training proceeds, so "auto" checks at 0, 1, 2, 4 ... 256, and then every 500 steps."""
    if isinstance(every, int):
        return step % every == 0
    return step & (step - 1) == 0 if step <= _DENSE_UNTIL else step % _SPARSE_EVERY == 0


@dataclass
class _Ballot:
    check: Check | None
    excess: float
    confirmed: bool
    has_next: bool
    wants_divergences: bool
    policy: str
    unshared: Divergence | None


class CheckScheduler:
    def __init__(self, run: Run, publish: Callable[[], None]) -> None:
        self._run, self._publish = run, publish
        self._handler = DivergenceHandler(run)
        self._finite: FiniteWatch[Callable[[], Step | None]] = FiniteWatch()
        self._adjustments: dict[str, Adjustments] = {}
        self._follow_ups: dict[str, int] = {}
        self._has_tried = self._has_checked = False
        self._diagnoses = 0
        self._diagnosed: BaseException | None = None
        self._cost = Cost()
        # A short test after a fit must not replace the fit's figure.
        self._reports_cost = run.main_stage == "train" or run.memory.report.time_share is None

    def watches(self, stage: str, autocast: bool = False) -> bool:
        return not (self._run.is_strict(stage) or self._run.why_no_shadow(autocast))

    def has_follow_up(self, stream: str) -> bool:
        return self._follow_ups.get(stream, 0) > 0

    def is_due(self, step: int, stream: str = "train") -> bool:
        """For a training step. The answer is the same on every rank."""
        if is_scheduled(step, self._run.options.check_every_n_steps) or self.has_follow_up(stream):
            return True
        # A run that resumes from an unchecked one, or leaves FP32 by its schedule, should not wait 500 steps.
        return not (self._has_tried or self._run.memory.judges) and self._run.options.check_every_n_steps == "auto"

    @signals_deferred()
    def check(self, step: Step, alone: bool = False) -> None:
        """Make a check. Only a divergence under ``on_divergence="raise"`` and Ctrl-C get out of it."""
        ranks = self._run.host.ranks.alone() if alone else self._run.host.ranks
        self._follow_ups[step.stream] = self._follow_ups.get(step.stream, 0) - 1
        if reason := self._run.host.cannot_replay:
            return self.skip(reason)
        self._has_tried = True
        try:
            with giving_memory_back(step.device):
                divergence = self._judge(step, ranks)
        except Aborted as aborted:
            return self.skip(aborted.reason)
        except Exception as error:
            if isinstance(error, Warning):  # The user turned warnings into errors.
                raise
            return self.skip(f"the check raised {describe_error(error)}")
        if divergence:
            self._follow_ups.pop(step.stream)
        return self._conclude(step, ranks, divergence, may_raise=True)

    def skip(self, reason: str, quietly: bool = False) -> None:
        self._has_tried = True
        is_new = self._run.memory.add_skip(reason)
        self._publish()
        if is_new and not quietly:
            self._run.host.tell(reason, f"a check was skipped: {reason}. Training is not affected.")

    def _measurement(self, step: Step, ranks: RankGroup, failure: BaseException | None = None) -> Measurement:
        judges = self._run.memory.judges
        judge = (
            judges.setdefault(step.stream, ErrorHistory()) if len(judges) < _MOST_STREAMS else judges.get(step.stream)
        )
        tolerances = Tolerances.choose(self._run.options, step)
        return Measurement(
            step, ranks, judge or ErrorHistory(), tolerances, failure, self._adjustments.get(step.stream)
        )

    def _as_check(self, measurement: Measurement) -> Check:
        run = self._run
        cpu_bfloat16 = run.state.policy == "medium" and run.host.device.type == "cpu"
        return measurement.as_check(format_name(measurement.step.half, run.options.emulate, cpu_bfloat16))

    def _judge(self, step: Step, ranks: RankGroup) -> Divergence | None:
        measurement = self._measurement(step, ranks)
        with self._cost.timing(step):
            measurement.conduct()
        self._learn_from(measurement)
        self._note_cost()
        if advice := self._cost.advice(step.number):
            self._run.host.say(advice)
        ballots: list[_Ballot] = ranks.exchange("ballot", self._ballot(measurement))
        self._run.compare_ranks([f"policy '{ballot.policy}'" for ballot in ballots])
        cast = [ballot for ballot in ballots if ballot.check]
        if not cast:
            self.skip(f"the {step.stage} step returned and logged nothing to compare", quietly=True)
            return None
        worst = max(cast, key=lambda ballot: (ballot.confirmed, ballot.excess))
        assert worst.check is not None
        self._record(worst.check)
        if not any(ballot.wants_divergences for ballot in ballots):
            return None
        if worst.excess and all(ballot.has_next for ballot in ballots):
            self._follow_ups[step.stream] = _FOLLOW_UPS if step.stage == "train" else 1
        if worst.confirmed:
            leader = ballots.index(worst)
            leads = not ranks.is_distributed or leader == ranks.rank
            divergence = investigate(measurement, worst.check, leads, self._run.host.say)
            return ranks.exchange("finding", divergence if leads else None)[leader]
        return next((ballot.unshared for ballot in ballots if ballot.unshared), None)

    def _learn_from(self, measurement: Measurement) -> None:
        if len(self._adjustments) < _MOST_STREAMS:
            self._adjustments[measurement.step.stream] = measurement.replayer.adjustments
        unchecked = self._run.memory.report.unchecked
        for text in measurement.unchecked:
            self._run.needs_half = True
            if text not in unchecked:
                unchecked.append(text)
                self._run.host.say(f"{text}. The code around it is checked.")

    def _ballot(self, measurement: Measurement) -> _Ballot:
        step, judge, excess = measurement.step, measurement.judge, measurement.excess
        check, confirmed = None, False
        if measurement.errors:
            check = self._as_check(measurement)
            judge.note(measurement.differences, check.suspicious)
            confirmed = judge.confirms(excess, step.stage == "train", step.is_final and not step.has_next)
        unshared = self._handler.unshared if measurement.ranks.is_distributed else None
        policy = str(_flags.read().policy)
        return _Ballot(check, excess, confirmed, step.has_next, self._handler.wants_divergences, policy, unshared)

    def _record(self, check: Check) -> None:
        self._has_checked = True
        self._run.memory.add_check(check)

    def _conclude(self, step: Step, ranks: RankGroup, divergence: Divergence | None, may_raise: bool) -> None:
        checks = self._run.memory.report.checks
        check = checks[-1] if checks and (checks[-1].step, checks[-1].stage) == (step.number, step.stage) else None
        message = self._handler.react(divergence, step, ranks) if divergence else None
        if (
            divergence and ranks.is_distributed == self._run.host.ranks.is_distributed
        ):  # Other ranks would come to checks that this one drops.
            self._follow_ups.clear()
        if check or divergence:
            self._run.log(step.number, **(_readings(check) if check else {}))
        self._publish()
        if message:
            self._handler.announce(message, ranks, may_raise)

    def watch_loss(self, loss: Tensor | None, describe: Callable[[], Step | None]) -> None:
        """Explain the real step's loss if it is not finite. On CUDA that waits for the next call, or :meth:`settle`."""
        self._explain(self._finite.watch(loss, describe))

    def settle(self) -> None:
        """Wait for the last loss. Call it before the weights change, when backward keeps the device busy."""
        self._explain(self._finite.settle())

    def _explain(self, describe: Callable[[], Step | None] | None) -> None:
        if describe and (step := describe()):
            self.diagnose(step)

    def diagnose(self, step: Step, failure: BaseException | None = None) -> None:
        """The real step raised ``failure``, or else its loss was not finite. Find out whether precision is why."""
        if failure is not None:
            is_ours = isinstance(failure, (PrecisionDivergenceError, Warning))
            if failure is self._diagnosed or is_ours or not isinstance(failure, Exception) or is_out_of_memory(failure):
                return
            self._diagnosed = failure
        elif self._diagnoses >= _MOST_DIAGNOSES or not self._handler.wants_divergences or self._handler.unshared:
            return
        if self._run.host.cannot_replay or step.sharded:
            return
        self._diagnoses += 1
        self._diagnose(step, failure)

    @signals_deferred()
    def _diagnose(self, step: Step, failure: BaseException | None) -> None:
        ranks = self._run.host.ranks.alone()
        try:
            measurement = self._measurement(step, ranks, failure)
            with giving_memory_back(step.device):
                measurement.conduct()
            if not math.isinf(measurement.excess):
                return
            check = self._as_check(measurement)
            self._record(check)
            divergence = investigate(measurement, check, True, self._run.host.say)
        except Exception:  # The step fails in FP32 too, or cannot be replayed. There is nothing to add.
            return
        self._conclude(step, ranks, divergence, may_raise=failure is None)

    def _note_cost(self) -> None:
        if self._reports_cost:
            self._run.memory.report.time_share = self._cost.share

    def finish(self, completed: bool) -> None:
        run = self._run
        self._note_cost()
        self._handler.save_report()
        self._publish()
        if completed and self._has_tried and not self._has_checked:
            reasons = "; ".join(run.memory.report.skipped[:3])
            run.host.tell("unchecked", f"no check could be made, so this run was never compared with FP32: {reasons}.")


def _readings(check: Check) -> dict[str, float | None]:
    worst_metric = max((check.metric_errors or {}).values(), default=None)
    if check.stage != "train":  # The two curves are training's.
        return {"metric_error": check.loss_error if worst_metric is None else worst_metric}
    names = ("loss", "loss_fp32", "loss_error", "grad_error")
    return {"metric_error": worst_metric, **{name: getattr(check, name) for name in names}}
