"""What a comparison measured and concluded, as plain data."""

import os
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Run:
    """One training under one policy from one seed."""

    policy: str
    seed: int
    seconds_per_step: float | None = None
    """The median after warm-up, without data loading and validation."""
    metrics: dict[str, float] = field(default_factory=dict)
    """The trained model's validation metrics, under the policy that trained it."""
    metrics_fp32: dict[str, float] = field(default_factory=dict)
    """The same model's, in strict FP32."""
    error: str | None = None
    """Why the run failed, if it did."""


@dataclass(frozen=True)
class Spread:
    """A value over the seeds. ``std`` is None for a single seed."""

    mean: float
    std: float | None


@dataclass(frozen=True)
class Score:
    """One validation metric of the models that one policy trained."""

    in_fp32: Spread
    as_trained: Spread
    verdict: str
    """How ``in_fp32`` compares with that of the FP32 runs: "baseline", "same", "better", "worse", "differs" (where
    it is not known which way is better) or "cannot tell"."""
    scoring_differs: bool
    """Whether the same model scores otherwise under the policy than in FP32."""


@dataclass(frozen=True)
class Summary:
    """The runs of one policy that finished."""

    policy: str
    seeds: int
    seconds_per_step: float | None
    speedup: float | None
    """Over FP32. None under emulation."""
    scores: dict[str, Score]


@dataclass(frozen=True, repr=False)
class Comparison:
    """The result of :func:`compare_policies`. It prints as a table."""

    runs: list[Run]
    summaries: dict[str, Summary]
    recommended: str | None
    """A policy's name, or None where the seeds cannot tell."""
    advice: str
    """The recommendation and its grounds, in words."""
    device: str
    emulated: bool

    def to_csv(self) -> str:
        from .tables import as_csv

        return as_csv(self)

    def to_markdown(self) -> str:
        from .tables import as_markdown

        return as_markdown(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the table as CSV (``.csv``) or Markdown (``.md``)."""
        from .tables import save

        save(self, path)

    def __repr__(self) -> str:
        from .tables import as_text

        return as_text(self)

    _repr_markdown_ = to_markdown
