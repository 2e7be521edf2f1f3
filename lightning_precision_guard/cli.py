"""A top-level ``precision_guard:`` key for LightningCLI. It needs the ``cli`` extra."""

from typing import Any

from lightning.pytorch.cli import LightningCLI

from ._adapters.callback import PrecisionGuard

__all__ = ["PrecisionGuardCLI", "add_precision_guard_arguments"]


def add_precision_guard_arguments(parser: Any) -> None:
    """Give a LightningCLI the ``precision_guard:`` key and the ``--precision_guard.*`` flags.

    Call it from ``add_arguments_to_parser``, in a subclass of either ``lightning.pytorch``'s or
    ``pytorch_lightning``'s CLI. The guard is then on even where the key is absent; ``enabled: false`` turns it off.
    """
    parser.add_lightning_class_args(PrecisionGuard, "precision_guard")


class PrecisionGuardCLI(LightningCLI):
    """A LightningCLI with the ``precision_guard:`` key."""

    def add_core_arguments_to_parser(self, parser: Any) -> None:
        # Not in `add_arguments_to_parser`, which a subclass overrides without calling its parent's.
        super().add_core_arguments_to_parser(parser)
        add_precision_guard_arguments(parser)
