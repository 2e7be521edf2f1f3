"""The replays of one check: FP32, as trained, and the perturbations that show how far harmless noise reaches."""

import copy
import gc
import math
from collections.abc import Callable

import torch

from .._records import Check
from .._replay.gradients import fold
from .._replay.recording import GRADIENT, LOSS
from .._replay.replayer import Adjustments, Outcome, Replayer
from .._replay.step import Step
from .._replay.variants import AS_TRAINED, DOUBLE, STRICT, TRUNCATED, Variant, batch_size
from .._utils.distributed import Aborted, RankGroup
from .._utils.errors import NotFinite, is_out_of_memory
from .._utils.torch_private import local_shard
from .distance import Difference, compare
from .formats import format_name
from .verdict import ErrorHistory, Tolerances, errors, few_samples

_MANTISSA_BITS = {None: 10, torch.float16: 10, torch.bfloat16: 7}
_SMALLEST_BATCH_SHARE = 1 / 64
_NOISE_DRAWS = 3
_MARGIN = 4
_WIDE_MARGIN = 30  # For a number that weight noise moves by a tenth, and so is itself mostly noise.
_FP32_NOISE = 1e-6
_FOLDED_FOR_NOISE = 2**14
_MOST_METRICS = 32
_MOST_REFUSALS = 8


def _with_margin(name: str, moved: float) -> float:
    return moved * (_WIDE_MARGIN if name != GRADIENT and moved > 0.1 else _MARGIN)


def _has_finite_weights(step: Step) -> bool:
    """Whether no weight is NaN or infinite. An infinite buffer or frozen parameter may be a mask."""
    tensors = [tensor for module in step.modules for tensor in (*module.parameters(), *module.buffers())]
    shards = [(local_shard(t.detach()), t.requires_grad) for t in tensors if t.layout == torch.strided]
    return not any((~shard.isfinite() if trains else shard.isnan()).any() for shard, trains in shards)


class Measurement:
    """Measures a step's errors, and which of them are more than noise.

    Args:
        failure: What the real step raised. A replay that raises the same counts as an infinite error.
    """

    def __init__(
        self,
        step: Step,
        ranks: RankGroup,
        history: ErrorHistory,
        tolerances: Tolerances,
        failure: BaseException | None = None,
        adjustments: Adjustments | None = None,
    ) -> None:
        self.step, self.ranks, self.history, self.tolerances, self.failure = step, ranks, history, tolerances, failure
        self.replayer = Replayer(step, ranks, copy.copy(adjustments) or Adjustments())
        self._refusals = 0
        self.differences: dict[str, Difference] = {}
        self.errors: dict[str, float] = {}
        self.over_limit: set[str] = set()
        """The names of the errors that are over tolerance, and over the noise floor."""
        self.noise_floor: dict[str, float] = {}
        """For each name, the error up to which weight noise explains it."""
        self._scales: dict[str, float] = {}
        self._reference: Outcome | None = None

    def run(self) -> None:
        """Measure, adjusting the replays until they run. Raises :class:`Aborted` on every rank if they cannot."""
        while True:
            try:
                with self.ranks.sync_errors():
                    return self._run_once()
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
            with self.ranks.sync_errors():
                self.replayer.run(AS_TRAINED)  # It shows the kernel's types, and that the error is float32's.
        except Aborted as aborted:
            return aborted.out_of_memory and self._adapt_to(aborted)
        return True

    def _run_once(self) -> None:
        self._measure()
        if not self.ranks.any("over_limit", self.over_limit):
            return
        for test, applies in self._noise_tests():
            if self.ranks.any(test.__name__, [name for name in self.over_limit if applies(name)]):
                test()

    def _measure(self) -> None:
        self._reference = None
        differences = self._differences(AS_TRAINED)
        gradient = differences.get(GRADIENT)
        if gradient and self.step.scale_loss and math.isinf(gradient.distance):
            del differences[GRADIENT]  # A scaler finds its scale by overflowing now and then, and skips those steps.
        self.differences = {name: found for name, found in differences.items() if math.isfinite(found.size)}
        if len(self.differences) < len(differences) and not _has_finite_weights(self.step):
            raise NotFinite("the weights are already not finite, so this step cannot show what made them so")
        if differences and not self.differences:
            raise NotFinite("the step is not finite in FP32 either, so precision is not the cause")
        self._scales = self.history.scales(self.differences)
        self.errors = errors(self.differences, self._scales)
        self.over_limit = {name for name, error in self.errors.items() if error > self.tolerances.of(name)}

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

    def _noise_tests(self) -> list[tuple[Callable[[], None], Callable[[str], bool]]]:
        def finite(name: str) -> bool:
            return math.isfinite(self.errors[name])

        # A line search cannot absorb noise, however harmless its source.
        return [
            (self._test_weight_noise, lambda name: finite(name) and not self.step.line_search),
            (self._test_counts, lambda name: finite(name) and name != GRADIENT),
            (self._test_repeatability, finite),
        ]

    def _test_weight_noise(self) -> None:
        """Some models, deep ReLU networks above all, move this far for any weights that are one rounding away."""
        fold(self.reference().gradient, _FOLDED_FOR_NOISE)  # It makes room for the moved weights.
        bits = _MANTISSA_BITS[self.step.half]
        self._draw_weight_noise(bits, set(self.errors), _with_margin)
        # A token or the choice of an expert flips wholly or not at all, so here the margin is put on the noise.
        arrays = {name for name in self.over_limit if name != GRADIENT and self.differences[name].value is None}
        if self.ranks.any("arrays", arrays):
            self._draw_weight_noise(bits - 3, arrays, lambda name, moved: moved)

    def _draw_weight_noise(self, bits: int, names: set[str], floor: Callable[[str, float], float]) -> None:
        # In a small model, or at a kink of the loss, one draw of noise often moves little by chance.
        for seed in range(_NOISE_DRAWS):
            for name, moved in self.errors_of(Variant(torch.float32, weight_noise_bits=bits, noise_seed=seed)).items():
                if name in names and math.isfinite(moved):
                    self.noise_floor[name] = max(floor(name, moved), self.noise_floor.get(name, 0))
            self.over_limit = {name for name in self.over_limit if self.errors[name] > self.noise_floor.get(name, 0)}
            if not self.ranks.any("noise", self.over_limit & names):
                break

    def _test_counts(self) -> None:
        """An accuracy jumps by a whole sample when a near tie falls the other way."""
        samples = max(1.0, batch_size((self.step.args, self.step.kwargs)) * self.replayer.adjustments.batch_share)
        for name, truncated in self._differences(TRUNCATED).items():
            if name in self.over_limit and name != GRADIENT:
                found = self.differences[name]
                is_noise = (
                    truncated.distance > 0.1 * self._scales[name] and found.distance < _WIDE_MARGIN * truncated.distance
                )
                if (
                    is_noise
                    or self._is_zero(name, truncated)
                    or (truncated.distance == 0 and found.distance <= few_samples(found, samples))
                ):
                    self.over_limit.remove(name)

    def _is_zero(self, name: str, truncated: Difference) -> bool:
        """A mean of centred values is only FP32's own noise. As against an exact zero, the distance is the error."""
        found = self.differences[name]
        is_noise = found.size < _FP32_NOISE and 0.1 * found.size < truncated.distance < _FP32_NOISE
        return is_noise and found.distance < self.tolerances.of(name)

    def _test_repeatability(self) -> None:
        """A timing, or a draw from a source that no seed reaches, differs between two FP32 replays too."""
        plain_numbers = {name for name, value in self.reference().values.items() if isinstance(value, float)}
        for name, moved in self.errors_of(STRICT).items():
            if name in self.over_limit and moved > (1e-4 if name in plain_numbers else self.errors[name] / 100):
                self.over_limit.remove(name)

    @property
    def worst_ratio(self) -> float:
        """How many times over its tolerance the worst error over its limit is."""
        return max((self.errors[name] / self.tolerances.of(name) for name in self.over_limit), default=0.0)

    def float64_errors(self) -> dict[str, float]:
        """How far FP32 is from float64, or nothing where the device or an operation has no float64."""
        replayer = Replayer(self.step, self.ranks, self.replayer.adjustments, has_float64=True)
        self._reference = None
        try:
            with self.ranks.sync_errors():
                exact = replayer.run(DOUBLE)
                differences = compare(replayer.run(STRICT, exact), exact)
        except Aborted:
            return {}
        finite = {name: found for name, found in differences.items() if math.isfinite(found.size)}
        return errors(finite, ErrorHistory(peak_gradient=self.history.peak_gradient).scales(finite))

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
            suspicious=bool(self.over_limit),
            format=format,
            rank=self.ranks.rank,
            batch_share=self.replayer.adjustments.batch_share,
        )
