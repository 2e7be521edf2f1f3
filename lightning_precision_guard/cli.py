"""A top-level ``precision_guard:`` key for LightningCLI. It needs the ``cli`` extra."""

from collections.abc import Callable
from functools import partial
from typing import Any

from lightning.pytorch.cli import LightningCLI

from ._adapters.trainer.callback import PrecisionGuard

__all__ = ["PrecisionGuardCLI", "add_precision_guard_arguments"]

_KEY = "precision_guard"


def add_precision_guard_arguments(parser: Any) -> None:
    """Give a LightningCLI the ``precision_guard:`` key and the ``--precision_guard.*`` flags.

    Call it from ``add_arguments_to_parser``, in a subclass of either ``lightning.pytorch``'s or
    ``pytorch_lightning``'s CLI. The guard is then on even where the key is absent; ``enabled: false`` turns it off.

    Args:
        parser: The CLI's ``LightningArgumentParser``.
    """
    parser.add_lightning_class_args(PrecisionGuard, _KEY)
    group = parser.groups.get(_KEY)
    if instantiate := getattr(group, "instantiate_class", None):
        group.instantiate_class = partial(_instantiate, instantiate)


def _instantiate(instantiate: Callable[[Any, Any], None], group: Any, config: Any) -> None:
    """Build the guard, after turning an empty or boolean ``precision_guard:`` key into options.

    jsonargparse accepts a key without options, and then fails with a message that names no key.
    """
    given = config.get(_KEY)
    if given is None or isinstance(given, bool):
        config[_KEY] = type(config)(enabled=given is not False)
    elif not hasattr(given, "keys"):
        raise ValueError(f"{_KEY}: {given!r} is not valid. Give options by name, such as `policy: fp32`, or false.")
    instantiate(group, config)


class PrecisionGuardCLI(LightningCLI):
    """A LightningCLI with the ``precision_guard:`` key."""

    def add_core_arguments_to_parser(self, parser: Any) -> None:
        # Not in `add_arguments_to_parser`, which a subclass overrides without calling its parent's.
        super().add_core_arguments_to_parser(parser)
        add_precision_guard_arguments(parser)
