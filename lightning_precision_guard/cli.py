"""A top-level ``precision_guard:`` key for LightningCLI. It needs the ``cli`` extra."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

from ._adapters.trainer.callback import PrecisionGuard

if TYPE_CHECKING:
    from jsonargparse import Namespace
    from pytorch_lightning.cli import LightningArgumentParser as StandaloneParser

__all__ = ["PrecisionGuardCLI", "add_precision_guard_arguments"]

_KEY = "precision_guard"


def add_precision_guard_arguments(parser: "LightningArgumentParser | StandaloneParser") -> None:
    """Give a LightningCLI the ``precision_guard:`` key and the ``--precision_guard.*`` flags.

    Call it from ``add_arguments_to_parser``, in a subclass of either ``lightning.pytorch``'s or
    ``pytorch_lightning``'s CLI. The guard is then on even where the key is absent; ``enabled: false`` turns it off.

    Args:
        parser: The CLI's ``LightningArgumentParser``.

    Examples:
        >>> from lightning.pytorch.cli import LightningArgumentParser
        >>> from lightning_precision_guard.cli import add_precision_guard_arguments
        >>> parser = LightningArgumentParser()
        >>> add_precision_guard_arguments(parser)
        >>> parser.parse_args(["--precision_guard.policy=fp32"]).precision_guard.policy
        'fp32'
    """
    # The guard is a Callback of both packages, but a type checker sees only one of its two bases.
    parser.add_lightning_class_args(PrecisionGuard, _KEY)  # type: ignore[arg-type]
    group = (parser.groups or {}).get(_KEY)
    if group is not None and (instantiate := getattr(group, "instantiate_class", None)):
        group.instantiate_class = partial(_instantiate, instantiate)  # type: ignore[attr-defined]


def _instantiate(instantiate: Callable[[object, "Namespace"], None], group: object, config: "Namespace") -> None:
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
    """A LightningCLI with the ``precision_guard:`` key. It takes the arguments of ``LightningCLI``.

    Examples:
        >>> from lightning.pytorch.demos.boring_classes import BoringModel
        >>> from lightning_precision_guard.cli import PrecisionGuardCLI
        >>> words = ["--precision_guard.on_divergence=pin", "--trainer.accelerator=cpu", "--seed_everything=false"]
        >>> cli = PrecisionGuardCLI(BoringModel, args=words, run=False)
        >>> cli.config.precision_guard.on_divergence
        'pin'
    """

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        # Not in `add_arguments_to_parser`, which a subclass overrides without calling its parent's.
        super().add_core_arguments_to_parser(parser)
        add_precision_guard_arguments(parser)
