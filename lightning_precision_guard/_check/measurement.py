"""One check: the two replays, and the second opinions that keep harmless rounding from raising an alarm."""

import copy
import gc
import math
from collections.abc import Callable

import torch

from .._monitor.context import format_name
from .._records import Check
from .._replay.recording import GRADIENT, LOSS
from .._replay.replayer import Adjustments, Outcome, Replayer
from .._replay.step import Step
from .._replay.variants import AS_TRAINED, DOUBLE, STRICT, TRUNCATED, Variant, batch_size
from .._utils.distributed import Aborted, RankGroup
from .._utils.errors import UnsafeToReplay, is_out_of_memory
from .._utils.torch_private import local_shard
from .distance import Difference, compare
from .verdict import ErrorHistory, Tolerances, errors, few_samples

_MANTISSA_BITS = {None: 10, torch.float16: 10, torch.bfloat16: 7}
_SMALLEST_BATCH_SHARE = 1 / 64
_CONTROL_DRAWS = 3
_CONTROL_FACTOR = 4
_NOISE_FACTOR = 30  # For a number that the control moves by a tenth, and so is itself mostly noise.
_FP32_NOISE = 1e-6
_THIN_ABOVE = 2**16
_MOST_METRICS = 32
_MOST_REFUSALS = 8


def _with_margin(name: str, moved: float) -> float:
    return moved * (_NOISE_FACTOR if name != GRADIENT and moved > 0.1 else _CONTROL_FACTOR)


def _has_finite_weights(step: Step) -> bool:
    """An infinite buffer or frozen parameter may be a mask."""
    tensors = [tensor for module in step.modules for tensor in (*module.parameters(), *module.buffers())]
    shards = [(local_shard(t.detach()), t.requires_grad) for t in tensors if t.layout == torch.strided]
    return not any((~shard.isfinite() if trains else shard.isnan()).any() for shard, trains in shards)


class Measurement:
    """Args:
    failure: What the real step raised. A replay that raises the same counts as an infinite error.
    """

    def __init__(
        self,
        step: Step,
        ranks: RankGroup,
        judge: ErrorHistory,
        tolerances: Tolerances,
        failure: BaseException | None = None,
        adjustments: Adjustments | None = None,
    ) -> None:
        self.step, self.ranks, self.judge, self.tolerances, self.failure = step, ranks, judge, tolerances, failure
        self.replayer = Replayer(step, ranks, copy.copy(adjustments) or Adjustments())
        self._refusals = 0
        self.differences: dict[str, Difference] = {}
        self.errors: dict[str, float] = {}
        self.suspects: set[str] = set()
        """The names of the errors that are over tolerance, and that nothing excuses."""
        self.harmless: dict[str, float] = {}
        """For each name, the error up to which the control excuses it."""
        self._scales: dict[str, float] = {}
        self._reference: Outcome | None = None

    def conduct(self) -> None:
        """Raises :class:`Aborted`, on every rank alike, if the check cannot be made."""
        while True:
            try:
                with self.ranks.together():
                    return self._conduct()
            except Aborted as aborted:
                self._reference = None
                if not self._adapt_to(aborted):
                    raise
            gc.collect()
            torch.cuda.empty_cache()

    def _adapt_to(self, aborted: Aborted) -> bool:
        adjustments = self.replayer.adjustments
        if aborted.out_of_memory:
            adjustments.batch_share /= 2
            return adjustments.batch_share >= _SMALLEST_BATCH_SHARE
        if (
            self.step.half
            and not adjustments.upcasts
            and any(w in aborted.reason for w in ("dtype", "Half", "BFloat16"))
        ):
            adjustments.upcasts = True
            return True
        return bool(self.step.half) and self._keep_a_kernel_half()

    def _keep_a_kernel_half(self) -> bool:
        """Whether to try again after a reference that raised, perhaps in a kernel that has no float32."""
        adjustments, refusers = self.replayer.adjustments, self.replayer.refusers
        self.replayer.refusers, self._refusals = [], self._refusals + 1
        kept = [kernel.target for kernel in adjustments.half_kernels]
        new = [kernel for kernel in refusers if kernel.target not in kept][:1]
        if not self.ranks.any("refusers", new) or self._refusals > _MOST_REFUSALS:
            return False
        if self._refusals == 1:  # An error that does not come again must not cost a kernel its checks.
            return True
        adjustments.half_kernels = [*adjustments.half_kernels, *new]
        try:
            with self.ranks.together():
                self.replayer.run(AS_TRAINED)  # It shows the kernel's types, and that the error is float32's.
        except Aborted as aborted:
            return aborted.out_of_memory and self._adapt_to(aborted)
        return True

    def _conduct(self) -> None:
        self._measure()
        if not self.ranks.any("suspects", self.suspects):
            return
        for opinion, applies in self._second_opinions():
            if self.ranks.any(opinion.__name__, [name for name in self.suspects if applies(name)]):
                opinion()

    def _measure(self) -> None:
        self._reference = None
        differences = self._differences(AS_TRAINED)
        gradient = differences.get(GRADIENT)
        if gradient and self.step.scale_loss and math.isinf(gradient.distance):
            del differences[GRADIENT]  # A scaler finds its scale by overflowing now and then, and skips those steps.
        self.differences = {name: found for name, found in differences.items() if math.isfinite(found.size)}
        if len(self.differences) < len(differences) and not _has_finite_weights(self.step):
            raise UnsafeToReplay("the weights are already not finite, so this step cannot show what made them so")
        if differences and not self.differences:
            raise UnsafeToReplay("the step is not finite in FP32 either, so precision is not the cause")
        self._scales = self.judge.scales(self.differences)
        self.errors = errors(self.differences, self._scales)
        self.suspects = {name for name, error in self.errors.items() if error > self.tolerances.of(name)}

    def reference(self) -> Outcome:
        if self._reference is None:
            self._reference = self.replayer.run(STRICT)
        return self._reference

    def _differences(self, variant: Variant) -> dict[str, Difference]:
        reference = self.reference()
        try:
            return compare(self.replayer.run(variant, reference), reference)
        except Exception as error:
            if variant.dtype or type(error) is not type(self.failure) or is_out_of_memory(error):
                raise
        values = compare(reference, reference)
        values.pop(GRADIENT, None)
        nothing = {LOSS: Difference(math.inf, 1.0)}
        return {name: found._replace(distance=math.inf, value=math.nan) for name, found in values.items()} or nothing

    def errors_of(self, variant: Variant) -> dict[str, float]:
        return errors(self._differences(variant), self._scales)

    def _second_opinions(self) -> list[tuple[Callable[[], None], Callable[[str], bool]]]:
        def finite(name: str) -> bool:
            return math.isfinite(self.errors[name])

        # A line search cannot absorb noise, however harmless its source.
        return [
            (self._excuse_by_control, lambda name: finite(name) and not self.step.line_search),
            (self._excuse_counts, lambda name: finite(name) and name != GRADIENT),
            (self._excuse_unrepeatable, finite),
        ]

    def _excuse_by_control(self) -> None:
        """Some models, deep ReLU networks above all, move this far for any weights that are one rounding away."""
        reference = self.reference()
        thins = self.ranks.any("thins", sum(tensor.numel() for tensor in reference.gradient.values()) > _THIN_ABOVE)
        if thins:  # Makes room for the moved weights. The control needs no more than an estimate.
            reference.subsample()
        bits = _MANTISSA_BITS[self.step.half]
        self._draw_controls(bits, set(self.errors), _with_margin)
        # A token or the choice of an expert flips wholly or not at all, so here the margin is put on the noise.
        arrays = {name for name in self.suspects if name != GRADIENT and self.differences[name].value is None}
        if self.ranks.any("arrays", arrays):
            self._draw_controls(bits - 3, arrays, lambda name, moved: moved)
        if thins:
            self._reference = None

    def _draw_controls(self, bits: int, names: set[str], excused: Callable[[str, float], float]) -> None:
        # In a small model, or at a kink of the loss, one draw of noise often moves little by chance.
        for seed in range(_CONTROL_DRAWS):
            for name, moved in self.errors_of(Variant(torch.float32, weight_noise_bits=bits, noise_seed=seed)).items():
                if name in names and math.isfinite(moved):
                    self.harmless[name] = max(excused(name, moved), self.harmless.get(name, 0))
            self.suspects = {name for name in self.suspects if self.errors[name] > self.harmless.get(name, 0)}
            if not self.ranks.any("control", self.suspects & names):
                break

    def _excuse_counts(self) -> None:
        """An accuracy jumps by a whole sample when a near tie falls the other way."""
        samples = max(1.0, batch_size((self.step.args, self.step.kwargs)) * self.replayer.adjustments.batch_share)
        for name, truncated in self._differences(TRUNCATED).items():
            if name in self.suspects and name != GRADIENT:
                found = self.differences[name]
                is_noise = (
                    truncated.distance > 0.1 * self._scales[name]
                    and found.distance < _NOISE_FACTOR * truncated.distance
                )
                if (
                    is_noise
                    or self._is_zero(name, truncated)
                    or (truncated.distance == 0 and found.distance <= few_samples(found, samples))
                ):
                    self.suspects.remove(name)

    def _is_zero(self, name: str, truncated: Difference) -> bool:
        """A mean of centred values is only FP32's own noise. As against an exact zero, the distance is the error."""
        found = self.differences[name]
        is_noise = found.size < _FP32_NOISE and 0.1 * found.size < truncated.distance < _FP32_NOISE
        return is_noise and found.distance < self.tolerances.of(name)

    def _excuse_unrepeatable(self) -> None:
        """A timing, or a draw from a source that no seed reaches, differs between two FP32 replays too."""
        plain_numbers = {name for name, value in self.reference().values.items() if isinstance(value, float)}
        for name, moved in self.errors_of(STRICT).items():
            if name in self.suspects and moved > (1e-4 if name in plain_numbers else self.errors[name] / 100):
                self.suspects.remove(name)

    @property
    def excess(self) -> float:
        """How many times over its tolerance the worst suspect is."""
        return max((self.errors[name] / self.tolerances.of(name) for name in self.suspects), default=0.0)

    def float64_errors(self) -> dict[str, float]:
        """How far FP32 is from float64, or nothing where the device or an operation has no float64."""
        replayer = Replayer(self.step, self.ranks, self.replayer.adjustments, has_float64=True)
        self._reference = None
        try:
            with self.ranks.together():
                exact = replayer.run(DOUBLE)
                differences = compare(replayer.run(STRICT, exact), exact)
        except Aborted:
            return {}
        finite = {name: found for name, found in differences.items() if math.isfinite(found.size)}
        return errors(finite, ErrorHistory(peak_gradient=self.judge.peak_gradient).scales(finite))

    @property
    def unchecked(self) -> list[str]:
        """What the reference ran in 16 bits too, in words."""
        half = format_name(self.step.half, emulated=False)
        names = sorted(self.replayer.kept_half)
        return [f"{name} refuses float32, so it stays in {half} in the FP32 reference" for name in names]

    def as_check(self, format: str) -> Check:
        loss = self.differences.get(LOSS)
        metrics = [name for name in self.errors if name not in (LOSS, GRADIENT)]
        if len(metrics) > _MOST_METRICS:
            metrics = sorted(metrics, key=self.errors.__getitem__, reverse=True)[:_MOST_METRICS]
        return Check(
            step=self.step.number,
            stage=self.step.stage,
            loss=loss.value if loss else None,
            loss_fp32=loss.reference if loss else None,
            loss_error=self.errors.get(LOSS),
            grad_error=self.errors.get(GRADIENT),
            metric_errors={name: self.errors[name] for name in metrics} or None,
            loss_tolerance=self.tolerances.loss,
            grad_tolerance=self.tolerances.gradient,
            metric_tolerance=self.tolerances.metric,
            suspicious=bool(self.suspects),
            format=format,
            rank=self.ranks.rank,
            batch_share=self.replayer.adjustments.batch_share,
        )
