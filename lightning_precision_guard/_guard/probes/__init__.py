"""The checks beside the steps. Each is a probe in a list, and the others do not depend on it."""

from .base import Probe, ProbeTools
from .epoch_metrics import EpochMetricsProbe
from .loss_scale import LossScaleProbe
from .lost_updates import LostUpdatesProbe
from .optimizer_updates import OptimizerProbe
from .stalled_sums import StalledSumsProbe

__all__ = ["ProbeTools", "make_probes"]

_PROBES = (LostUpdatesProbe, LossScaleProbe, OptimizerProbe, StalledSumsProbe, EpochMetricsProbe)


def make_probes(tools: ProbeTools) -> list[Probe]:
    """Return the probes of a run. A run without a shadow has none."""
    return [probe(tools) for probe in _PROBES] if tools.context.options.shadow else []
