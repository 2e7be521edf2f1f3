"""The two replays that every check makes, in FP32 and as trained, and the errors between them."""

import copy
import gc
import math
from collections.abc import Callable
from contextlib import ExitStack, suppress

import torch

from .._options import Options
from .._replay.replay_values import GRADIENT, LOSS, OPERATIONS, UPDATE
from .._replay.replayer import NO_HOOKS, Adjustments, Outcome, Replayer, ReplayHooks
from .._replay.step import Step
from .._replay.variants import AS_TRAINED, DOUBLE, STRICT, Variant
from .._report.records import Check
from .._report.summary import IN_REFERENCE_TOO
from .._strict import float8
from .._strict.module_names import plain_name
from .._utils.distributed import Aborted, RankGroup
from .._utils.errors import (
    NotFinite,
    UnsafeToReplay,
    describe_error,
    is_out_of_memory,
    is_prevented_assert,
    may_be_numerical,
)
from .._utils.frames import nearest_frame
from .._utils.patching import assign
from .._utils.torch_private import local_shard
from .._utils.user_code import is_plumbing
from .adjusting import ReplayAdjuster
from .distance import compare, gradient_sizes
from .formats import format_name
from .tolerances import MORE_OPERATIONS, WEIGHT_GRADIENT, Tolerances, is_gradient, is_loss
from .verdict import Difference, ErrorHistory, Kind, Reading, relative

MANTISSA_BITS = {None: 10, torch.float16: 10, torch.bfloat16: 7}
_FLOAT8_BITS = 3
_SMALLEST_SCALE = 2**-14
_MOST_METRICS = 32
_MOST_CASTS = 32
_MOST_LOST_GRADIENTS = 4
_FAILURE_REPEATS = 5
_TOO_SMALL_TO_LEARN = 1e-10  # The norm of a gradient that is a hundredth of Adam's epsilon.


def _has_finite_weights(step: Step) -> bool:
    """Return whether no tensor of the model is NaN, and no trainable one is infinite.

    An infinite buffer or frozen parameter is allowed, since it may be a mask.
    """
    tensors = [tensor for module in step.modules for tensor in (*module.parameters(), *module.buffers())]
    shards = [(local_shard(t.detach()), t.requires_grad) for t in tensors if t.layout == torch.strided]
    return not any((~shard.isfinite() if trains else shard.isnan()).any() for shard, trains in shards)


def _kind_of(name: str, found: Difference) -> Kind:
    if is_gradient(name):
        return "gradient"
    # Like a sequence of tokens, the length of a loop may be wholly due to one flip.
    return "array" if found.value is None or name == OPERATIONS else "number"


class _LineChanges:
    """An observer that counts how often the step's operators move on to another line of its own."""

    def __init__(self) -> None:
        self.count = 0
        self._place: object = None

    def observe(self, *call: object) -> None:
        frame = nearest_frame(lambda frame: not is_plumbing(frame.f_code.co_filename))
        place = frame and (frame.f_code, frame.f_lineno)
        self.count += place != self._place
        self._place = place


class Measurement:
    """The errors of one step, and the replays that measure them.

    Args:
        failure: What the real step raised. A replay that raises the same counts as an infinite error. For a
            run that cures, so does whatever the step raises twice as trained and not in FP32.
    """

    def __init__(
        self,
        step: Step,
        ranks: RankGroup,
        history: ErrorHistory,
        options: Options,
        failure: BaseException | None = None,
        adjustments: Adjustments | None = None,
    ) -> None:
        self.step = step
        self.ranks = ranks
        self.history = history
        self._options = options
        self.failure = failure
        self.replayer = Replayer(step, ranks, copy.copy(adjustments) or Adjustments())
        self.adjuster = ReplayAdjuster(self.replayer)
        self.has_float8 = float8.may_use_float8(step.modules)
        self.defeats_scaler = False
        self.iterates_otherwise = False
        """Whether an optimizer makes another number of matmuls than in FP32, as an iteration that stalls does."""
        self._raised: Exception | None = None
        self._foresees_failure = False
        self.differences: dict[str, Difference] = {}
        self.scales: dict[str, float] = {}
        self.readings: dict[str, Reading] = {}
        self._weights: dict[str, int] = {}
        self._reference: Outcome | None = None

    @property
    def half(self) -> torch.dtype | None:
        """The 16-bit type that sets the step's precision, or None.

        The step's own use of 16 bits counts only if it includes matmuls, or if nothing else rounds.
        """
        is_main = (
            self.step.precision.half
            or self.replayer.adjustments.half_use.has_products
            or not self.step.precision.is_reduced
        )
        return self.replayer.half if is_main else None

    @property
    def mantissa_bits(self) -> int:
        """The number of mantissa bits of the step's coarsest format."""
        return _FLOAT8_BITS if self.has_float8 else MANTISSA_BITS[self.half]

    @property
    def tolerances(self) -> Tolerances:
        return Tolerances(self._options, bool(self.half), self.step.precision.line_search, self.has_float8)

    def run(self, test_noise: Callable[[], None]) -> None:
        """Measure the errors and call ``test_noise``, adjusting the replays until they run.

        Raises :class:`Aborted` on every rank if no adjustment helps.
        """
        while True:
            try:
                with self.ranks.sync_errors():
                    known = self._known_casts()
                    self._measure()
                    self.adjuster.agree_on_half()
                    if self.ranks.any("new casts", self._known_casts() != known):
                        # Replays that differ in their types run in another way, so the first pair does not count.
                        self._measure()
                    self._repeat_failure()
                    return test_noise()
            except Aborted as aborted:
                self._reference = None
                if not self._adapt_to(aborted):
                    raise
            gc.collect()
            torch.cuda.empty_cache()

    def _repeat_failure(self) -> None:
        """Replay a step that raised several more times, and skip the check unless it fails in most of them.

        An error that comes and goes could, by chance, spare the FP32 replay and hit the one as trained.
        """
        if not self.ranks.any("raised", self._raised is not None):
            return
        failures = 0
        for _ in range(_FAILURE_REPEATS):
            self._reference = None
            failures += any(math.isinf(found.distance) for found in self._differences(AS_TRAINED).values())
        if self._raised is not None and 2 * failures < _FAILURE_REPEATS:
            raise UnsafeToReplay(f"the step raises {describe_error(self._raised)} only now and then")

    def _known_casts(self) -> object:
        return self.replayer.half, self.replayer.adjustments.half_use.has_literals

    def _adapt_to(self, aborted: Aborted) -> bool:
        """Adjust the replays to what has aborted them, and return whether to try again."""
        self.replayer.abort_after_cuda_error()
        if aborted.out_of_memory:
            return self.adjuster.halve_batch()
        if not self._foresees_failure and self.ranks.any("raises", self._is_new_failure):
            self.failure = self.failure or self._raised
            self._foresees_failure = True
            return True
        return self.adjuster.keep_more_in_half()

    @property
    def _is_new_failure(self) -> bool:
        # Once the real step has asserted on the device, it is too late to explain it.
        if not (self._options.may_cure or is_prevented_assert(self._raised)):
            return False
        return not (self.failure or isinstance(self._raised, Aborted)) and may_be_numerical(self._raised)

    def _measure(self) -> None:
        """Replay the step in FP32 and as trained, and turn their differences into readings."""
        self._reference = None
        self._weights = {}
        self._raised = None
        differences = self._differences(AS_TRAINED, is_first=True)
        if self._foresees_failure and self._raised is None:
            self.failure = None
        gradient = differences.get(GRADIENT)
        if self.replayer.scale_loss and self.ranks.any("overflow", gradient and math.isinf(gradient.distance)):
            differences = self._without_scaler(differences)
        if not self._takes_more_steps(differences.get(OPERATIONS)):
            differences.pop(OPERATIONS, None)
        self.differences = {name: found for name, found in differences.items() if math.isfinite(found.size)}
        if len(self.differences) < len(differences) and not _has_finite_weights(self.step):
            raise NotFinite("the weights are already not finite, so this step cannot show what made them so")
        if differences and not self.differences:
            raise NotFinite("the step is not finite in FP32 either, so precision is not the cause")
        tolerances = self.tolerances
        self.differences = {n: found for n, found in self.differences.items() if not tolerances.is_off(n)}
        self.scales = self.history.scales(self.differences)
        self.readings.clear()
        for name, error in self._errors(self.differences).items():
            _, _, value, reference = self.differences[name]
            kind = _kind_of(name, self.differences[name])
            direction = 0 if value is None or reference is None else (value > reference) - (value < reference)
            errs_one_way = self.history.errs_one_way(name, direction)
            self.readings[name] = Reading(
                kind, error, tolerances.of(name), direction, is_loss(name), errs_one_way=errs_one_way
            )

    def _takes_more_steps(self, operations: Difference | None) -> bool:
        """Return whether the step makes several times as many matmuls as in FP32, because its own code runs longer.

        A fused kernel that exists for one type only changes that number too, but not the lines that run.
        """
        is_over = (
            operations
            and math.isfinite(operations.distance)
            and operations.distance > MORE_OPERATIONS.value * operations.size
        )
        if not self.ranks.any("more operations", is_over):
            return False
        counts = []
        for variant in (STRICT, AS_TRAINED):
            lines = _LineChanges()
            self.replayer.run(variant, hooks=ReplayHooks(lines.observe, forward_only=True))
            counts.append(lines.count)
        in_fp32, as_trained = counts
        return bool(is_over) and as_trained >= 2 * in_fp32

    def _without_scaler(self, scaled: dict[str, Difference]) -> dict[str, Difference]:
        """Return the differences to judge for a step whose scaled gradient has overflowed.

        A scaler finds its scale by overflowing, and skips those steps, so the gradient is normally left out. If it
        overflows even at the smallest scale, the scaler cannot help, and the step is measured without it.
        """
        with ExitStack() as undo:  # A replay that runs out of memory is made again, and needs the real scale then.
            assign(undo, self.replayer, "scale_loss", lambda loss: loss * _SMALLEST_SCALE)
            gradient = self._differences(AS_TRAINED).get(GRADIENT)
        if self.ranks.any("at any scale", gradient and math.isinf(gradient.distance)):
            self.replayer.scale_loss = None
            self.defeats_scaler = True
            return self._differences(AS_TRAINED)
        return {name: found for name, found in scaled.items() if not is_gradient(name)}

    def reference(self) -> Outcome:
        if self._reference is None:
            self._reference = self.replayer.run(STRICT)
        return self._reference

    def _differences(
        self, variant: Variant, hooks: ReplayHooks = NO_HOOKS, is_first: bool = False
    ) -> dict[str, Difference]:
        """Replay one variant, and return its differences from the reference.

        If a replay as trained raises the same type of error as ``failure``, every distance is infinite.
        """
        reference = self.reference()
        try:
            outcome = self.replayer.run(variant, reference, hooks)
            if is_first:
                self.iterates_otherwise = self.step.call.compares == "update" and outcome.products != reference.products
            if is_first and outcome.sizes:
                self._find_lost_gradients(gradient_sizes(outcome, reference))
            return compare(outcome, reference, self._weights)
        except Exception as error:
            self._raised = error if is_first else self._raised
            if variant.dtype or type(error) is not type(self.failure) or is_out_of_memory(error):
                raise
        values = compare(reference, reference)
        del values[OPERATIONS]
        nothing = {LOSS: Difference(math.inf, 1.0)}
        return {name: found._replace(distance=math.inf, value=math.nan) for name, found in values.items()} or nothing

    def _find_lost_gradients(self, sizes: dict[int, tuple[float, float]]) -> None:
        """Choose the weights that lose over half of their gradient, so that each gets a reading of its own.

        A gradient that underflows in fp16 is too small to show in the whole, yet Adam would follow it.
        """
        named = (pair for module in self.step.modules for pair in module.named_parameters())
        found = {f"{WEIGHT_GRADIENT}{plain_name(name)}": id(weight) for name, weight in named if id(weight) in sizes}
        lost = [name for name, key in found.items() if sizes[key][1] > max(2 * sizes[key][0], _TOO_SMALL_TO_LEARN)]
        self._weights = {name: found[name] for name in lost[:_MOST_LOST_GRADIENTS]}

    def _errors(self, differences: dict[str, Difference]) -> dict[str, float]:
        return {n: relative(found.distance, self.scales[n]) for n, found in differences.items() if n in self.scales}

    def errors_of(self, variant: Variant, hooks: ReplayHooks = NO_HOOKS) -> dict[str, float]:
        return self._errors(self._differences(variant, hooks))

    @property
    def errors(self) -> dict[str, float]:
        """The error of each value as trained."""
        return {name: reading.error for name, reading in self.readings.items()}

    @property
    def over_limit(self) -> list[str]:
        """The names of the readings that are over their limits, the worst first."""
        over = [name for name, reading in self.readings.items() if reading.excess]
        return sorted(over, key=lambda name: (-self.readings[name].excess, name))

    def harmful_casts(self) -> list[str]:
        """Return the names of the tensors whose cast by the framework alone brings an error over its limit."""
        found = []
        for name in self.ranks.all_gather("casts", self.step.framework_casts)[0][:_MOST_CASTS]:
            with suppress(Aborted), self.ranks.sync_errors():
                errors = self.errors_of(Variant(torch.float32, keeps_cast=name))
                if any(errors.get(over, 0) > self.readings[over].limit.value for over in self.over_limit):
                    found.append(name)
        return found

    def float64_errors(self) -> dict[str, float]:
        """Return FP32's own errors against float64. The result is empty if the step cannot run in float64."""
        replayer = Replayer(self.step, self.ranks, self.replayer.adjustments, has_float64=True)
        self._reference = None
        try:
            with self.ranks.sync_errors():
                exact = replayer.run(DOUBLE)
                differences = compare(replayer.run(STRICT, exact), exact)
        except Aborted:
            return {}
        finite = {name: found for name, found in differences.items() if math.isfinite(found.size)}
        scales = ErrorHistory(peak_gradient=self.history.peak_gradient).scales(finite)
        return {name: relative(found.distance, scales[name]) for name, found in finite.items()}

    @property
    def unchecked(self) -> list[str]:
        """A description of each thing that ran in reduced precision in the reference too."""
        half = format_name(self.replayer.half, emulated=False)
        kept = [f"{name} refuses float32, so it stays in {half}" for name in sorted(self.replayer.kept_half)]
        if self.replayer.adjustments.keeps_casts:
            kept.append(f"the step fails without its own casts, so they stay in {half}")
        texts = [f"{text} {IN_REFERENCE_TOO}" for text in (*kept, *sorted(self.replayer.opaque))]
        lacks_gradient = self.step.call.needs_grad and not self.step.replay.takes_gradient
        return [*texts, "the gradient under ZeRO-3"] if lacks_gradient else texts

    @property
    def needs_half(self) -> bool:
        """Whether some of the step cannot run in float32."""
        return bool(self.replayer.kept_half) or self.replayer.adjustments.keeps_casts

    def as_check(self, format: str) -> Check:
        """Return the record of this measurement. ``format`` names the format that the framework reduces to."""
        if own := None if self.step.precision.half else self.replayer.half:
            format = format_name(own, emulated=False) if self.half else f"{format} and {format_name(own, False)}"
        if self.has_float8:
            format = "float8"
        readings = self.readings
        tolerances = self.tolerances
        loss = self.differences.get(LOSS)
        metrics = [name for name in readings if name not in (LOSS, GRADIENT, UPDATE)]
        if len(metrics) > _MOST_METRICS:
            metrics.sort(key=lambda name: (readings[name].excess, readings[name].error), reverse=True)
            del metrics[_MOST_METRICS:]
        labels = {
            LOSS: "loss",
            GRADIENT: "gradient",
            UPDATE: "gradient",
            "loss": "logged loss",
            "gradient": "logged gradient",
        }
        shown = [name for name in (LOSS, GRADIENT, UPDATE, *metrics) if name in readings]
        return Check(
            step=self.step.position.number,
            stage=self.step.position.stage,
            loss=loss.value if loss else None,
            loss_fp32=loss.reference if loss else None,
            loss_error=readings[LOSS].error if LOSS in readings else None,
            grad_error=next((readings[name].error for name in (GRADIENT, UPDATE) if name in readings), None),
            metric_errors={name: readings[name].error for name in metrics} or None,
            loss_tolerance=tolerances.loss.value,
            grad_tolerance=tolerances.gradient.value,
            metric_tolerance=tolerances.metric.value,
            suspicious=bool(self.over_limit),
            format=format,
            rank=self.ranks.rank,
            batch_share=self.replayer.adjustments.batch_share,
            limits={labels.get(name, name): readings[name].limit for name in shown},
        )
