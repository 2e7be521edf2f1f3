"""Notices 16-bit running sums, such as a metric's state, that stop growing in a long loop."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from ..._check.formats import format_name
from ..._check.message import ACTIVITIES, mixed_precision
from ..._flags.autocast import HALF_DTYPES
from ..._utils.wording import percent
from .base import Probe, ProbeTools, result_or_none
from .sampling import sample, spacing

_SAMPLED_AFTER = (8, 16, 24, 32)
"""The numbers of batches after which the growth is measured. bf16 still adds these well."""
_LARGEST = 1024
_TOLERANCE = 0.1
_STEADY = 0.12
_FEWEST_STEADY = 0.25  # Among many elements of a batch norm's mean, some grow steadily by chance.


class StalledSumsProbe(Probe):
    """Samples the running sums early in each loop, and warns at its end of one that has stopped growing."""

    def __init__(self, tools: ProbeTools) -> None:
        super().__init__(tools)
        self._reactor = tools.reactor
        self._sums: dict[str, _LoopSums] = {}
        self._batches: dict[str, int] = {}
        self._has_warned = False

    def after_batch(self, stage: str, index: int) -> None:
        batches = index + 1
        self._batches[stage] = batches
        if self._has_warned or batches not in _SAMPLED_AFTER:
            return
        if batches == _SAMPLED_AFTER[0]:
            self._sums[stage] = _LoopSums(self._framework.modules)
        if stage in self._sums:
            result_or_none(self._sums[stage].note)

    def before_epoch_end(self, stage: str, number: int) -> None:
        sums = self._sums.pop(stage, None)
        if self._has_warned or sums is None or not sums.has_samples:
            return
        ranks = self._ranks_at(f"sums of {stage}/{number}")
        message = result_or_none(lambda: sums.look(self._batches[stage], stage, number))
        self._has_warned = self._reactor.report_lost_updates(message, number, ranks)


class _LoopSums:
    """Watches the small 16-bit tensors that modules keep, over one loop."""

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self._modules = modules
        self._samples: list[dict[str, Tensor]] = []

    @property
    def has_samples(self) -> bool:
        return len(self._samples) == len(_SAMPLED_AFTER) and all(self._samples)

    def note(self) -> None:
        """Sample the tensors. Call it after each number of batches in ``_SAMPLED_AFTER``."""
        self._samples.append({name: sample(tensor) for name, tensor in self._states()})

    def look(self, batches: int, stage: str, step: int) -> str | None:
        """Return a warning for a sum that grew steadily at first and whose terms now round away, or None."""
        if not self.has_samples:
            return None
        late = _SAMPLED_AFTER[-1]
        for name, tensor in self._states():
            value = sample(tensor)
            if any(name not in early or early[name].shape != value.shape for early in self._samples):
                continue
            course = torch.stack([early[name] for early in self._samples])
            shares = course.new_tensor(_SAMPLED_AFTER)[:, None] / late
            is_sum = ((course / course[-1] - shares).abs() < _STEADY).all(0)
            is_coarse = course[-1].abs() / late < spacing(value, tensor.dtype)
            expected = course[-1] * batches / late
            errors = (1 - value / expected).where(value.isfinite(), math.inf)
            errors = errors.where(is_sum & is_coarse & (value / course[-1] > 1), 0)
            if errors.max() > _TOLERANCE and is_sum.sum() >= _FEWEST_STEADY * course[-1].count_nonzero():
                worst = errors.argmax()
                format = format_name(tensor.dtype, emulated=False)
                return (
                    f"PrecisionGuard: {ACTIVITIES[stage]} under {format} differs from FP32 at step {step}.\n"
                    f"  after {batches:,} batches {name} is {value[worst]:.4g}, and by its first {late} it should be "
                    f"about {expected[worst]:.4g} (error {percent(errors.max().item())})\n"
                    f"  cause: {name} is a running sum in {format}, and its terms round away or overflow.\n"
                    f"  fix: keep it in float32, as precision={mixed_precision(format)} does for a metric or a buffer\n"
                    "  effect: logged values are wrong. They can mislead checkpoints and early stopping."
                )
        return None

    def _states(self) -> Iterator[tuple[str, Tensor]]:
        for prefix, module in (pair for root in self._modules for pair in root.named_modules()):
            for name, value in (*vars(module).items(), *module.named_buffers(recurse=False)):
                is_half = type(value) is Tensor and value.dtype in HALF_DTYPES and value.layout == torch.strided
                if is_half and 0 < value.numel() <= _LARGEST:
                    yield f"{prefix}.{name}".lstrip("."), value
