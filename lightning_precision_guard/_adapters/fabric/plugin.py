"""``PrecisionGuardPlugin``, Fabric's precision plugin."""

import copyreg
import itertools
import os
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.context import get_spawning_popen
from typing import TYPE_CHECKING, Any, Literal, TypeVar, cast
from weakref import WeakValueDictionary

from lightning.fabric import Fabric
from lightning.fabric.plugins import Precision
from torch.amp.grad_scaler import GradScaler

from ..._guard import Guard
from ..._legacy import Released, plain_guard
from ..._options import Options, Reaction, Stage
from ..._policy import Policy, PolicyName
from ..._report.report import Report
from ..._utils.choices import choose
from .. import lightning_private
from ..lightning_imports import standalone_class
from .fabric_adapter import TWO_GUARDS, FabricAdapter

if TYPE_CHECKING:

    class _StandalonePrecision:
        """``lightning_fabric``'s Precision."""

else:
    _StandalonePrecision = standalone_class("lightning_fabric.plugins", "Precision")

_F = TypeVar("_F", bound=Callable[..., Any])
_OLD_WORDS = {"64": "64-true", "32": "32-true", "16": "16-mixed", "bf16": "bf16-mixed"}
_PRECISIONS = (*_OLD_WORDS.values(), "16-true", "bf16-true", "transformer-engine", "transformer-engine-float16")

_PICKLE_KEY = "_run"
"""The key under which a pickle holds the guard's options and state. Stored pickles fix its spelling."""

_serials = itertools.count()
_guards: "WeakValueDictionary[int, PrecisionGuardPlugin]" = WeakValueDictionary()


def _revive(cls: type["PrecisionGuardPlugin"], origin: tuple[int, str, Options] | None) -> "PrecisionGuardPlugin":
    """Return the object to unpickle a plugin into: the matching guard of this process, or else a new one.

    A spawned process imports the script again. A guard at its top level has to be the one that Fabric brings.
    """
    if origin:
        serial, precision, options = origin
        again = _guards.get(serial)
        if again and again._asked == precision and again._adapter.guard.options == options:
            return again
    return cls.__new__(cls)


def _handed_over(name: str) -> Callable[..., Any]:
    """Return a method that forwards to the stock precision plugin's method of that name."""

    def method(self: "PrecisionGuardPlugin", *args: Any, **kwargs: Any) -> Any:
        return getattr(self._stock_plugin(), name)(*args, **kwargs)

    return method


class PrecisionGuardPlugin(Precision, _StandalonePrecision):
    """The guard for Fabric: ``Fabric(plugins=[PrecisionGuardPlugin()])``.

    At its first use, such as ``fabric.setup``, it sets the policy and hands its place to the plugin that Fabric would
    have chosen for ``precision``, which it then watches. :meth:`restore` or a ``with`` block gives the flags back.

    :class:`PrecisionGuard` describes the options that the two share in more detail.

    Args:
        policy: Where TF32 is allowed: "auto", "tf32-train", "tf32", "fp32", "medium", "inherit" or a Policy.
        precision: Any value of Fabric's ``precision`` argument.
        strict_stages: Stages to run in strict FP32. "train" means calls with gradients, and "validate", "test" or
            "predict" those without.
        strict_modules: Names or globs of submodules to run in strict FP32.
        strict_functions: Dotted paths of functions and methods to run in strict FP32.
        schedule: The policy from a given epoch on. It needs calls of :meth:`set_epoch`.
        shadow: Whether to replay calls in strict FP32 and compare them.
        check_every_n_steps: The interval between checks, or "auto", which starts dense and thins out.
        loss_tolerance: The relative loss error over which a check is suspicious.
        grad_tolerance: The same for the gradient.
        metric_tolerance: The same for results other than the loss. It also takes "off", or a mapping by name.
        on_divergence: The reaction to a divergence: "auto", "warn", "raise", "fallback" or "pin".
        emulate: Whether to make this device behave like a GPU that has TF32.
        enabled: With False the guard does nothing, and only ``precision`` applies.
        save_failure: Whether to save the batch, weights and random state of a step that diverges.
        pins: A report, a report file or a checkpoint, whose pins are in force from the start.

    Examples:
        >>> import torch
        >>> from lightning.fabric import Fabric
        >>> from lightning_precision_guard import PrecisionGuardPlugin
        >>> with PrecisionGuardPlugin(emulate=True) as guard:  # Leave `emulate` out on a GPU.
        ...     fabric = Fabric(accelerator="cpu", plugins=[guard])
        ...     model = fabric.setup(torch.nn.Linear(8, 1))
        ...     loss_of = guard.watch(lambda x, y: torch.nn.functional.mse_loss(model(x), y))
        ...     fabric.backward(loss_of(torch.randn(16, 8), torch.randn(16, 1)))
        >>> len(guard.report.checks), guard.report.diverged
        (1, False)
    """

    __module__ = "lightning_precision_guard"  # The name that pickles and configs get.

    # Each `Literal` has `str` beside it, or LightningCLI would refuse spellings such as "TF32".
    def __init__(
        self,
        policy: PolicyName | str | Policy = "auto",
        precision: str | int = "32-true",
        *,
        strict_stages: Stage | str | Sequence[Stage | str] | None = (),
        strict_modules: str | Sequence[str | int] | None = (),
        strict_functions: str | Sequence[str] | None = (),
        schedule: Mapping[int, PolicyName | str | Policy] | None = None,
        shadow: bool = True,
        check_every_n_steps: int | float | Literal["auto"] | str = "auto",
        loss_tolerance: float | str | None = None,
        grad_tolerance: float | str | None = None,
        metric_tolerance: float | bool | str | Mapping[str, float | bool | str] | None = None,
        on_divergence: Reaction | str = "auto",
        emulate: bool = False,
        enabled: bool = True,
        save_failure: bool = False,
        # Given `os.PathLike[str]`, LightningCLI would pass what the file holds in place of its path.
        pins: str | os.PathLike | Report | None = None,  # type: ignore[type-arg]
    ) -> None:
        self._adapter = FabricAdapter(Guard(Options.parse(locals())))
        word = choose("precision", str(precision), (*_PRECISIONS, *_OLD_WORDS))
        self._asked: str = _OLD_WORDS.get(word, word)
        self.precision = cast(Any, self._asked)
        self._precision_state: dict[str, Any] = {}
        self._serial = next(_serials)
        _guards[self._serial] = self

    def __reduce_ex__(self, protocol: Any) -> Any:
        if get_spawning_popen():  # The guard follows its Fabric into a spawned process.
            return _revive, (type(self), (self._serial, self._asked, self._adapter.guard.options)), vars(self)
        state = {name: value for name, value in vars(self).items() if name != "_adapter"}
        state |= {_PICKLE_KEY: self._adapter.to_plain(), "_precision_state": self.state_dict()["precision"]}
        return copyreg.__newobj__, (type(self),), state  # type: ignore[attr-defined]

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A guard at the top level of a spawned script already has its watched functions.
        watched = self._adapter.watched_functions if "_adapter" in vars(self) else []
        vars(self).update(state)
        stored = vars(self).pop(_PICKLE_KEY, None)
        if isinstance(stored, Released):
            if stored.precision:
                self._precision_state = stored.precision.state_dict()
            stored = {"monitor": plain_guard(stored.monitor), "step": stored._clock.step, "epoch": stored._epoch}
        if stored:
            self._adapter = FabricAdapter.from_plain(stored)
        self._adapter.watched_functions = watched

    @property
    def report(self) -> Report:
        """What the guard has found."""
        return self._adapter.guard.report

    def watch(self, function: _F) -> _F:
        """Have the loss that a function returns, and its gradient, compared with FP32. It is also a decorator.

        Calls go through unchanged, and when a check is due the call is replayed first. Without gradients, all that
        the function returns is compared.

        Args:
            function: The function that computes the loss.

        Returns:
            A wrapper to call in place of ``function``.
        """
        return self._adapter.watch(function, self._call_watched)

    def _call_watched(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        # In a spawned process, the adapter that came with the Fabric replaces the one that `watch` was called on.
        return self._adapter.call_watched(function, *args, **kwargs)

    def attach(self, fabric: Fabric) -> "PrecisionGuardPlugin":
        """Guard a Fabric that keeps its own precision plugin, as FSDP demands. The policy applies at once.

        Args:
            fabric: The Fabric to guard.

        Returns:
            This guard.

        Raises:
            ValueError: If the Fabric already has another guard, or this guard was given a different ``precision``.
        """
        if not lightning_private.is_fabric(fabric):
            raise TypeError(f"attach takes a Fabric, not {fabric!r}.")
        own = fabric.strategy.precision
        if isinstance(own, PrecisionGuardPlugin) and own is not self:
            raise ValueError(TWO_GUARDS)
        if self._asked not in ("32-true", own.precision) and self._adapter.fabric is not fabric:
            raise ValueError(
                f"The guard has precision={self._asked!r} and the Fabric has {own.precision!r}. "
                "With attach, give the precision to Fabric alone."
            )
        self._bind(fabric)
        self._adapter.begin()
        return self

    def set_epoch(self, epoch: int) -> None:
        """Apply the ``schedule``'s policy for an epoch. Call it on every rank.

        Args:
            epoch: The epoch that is about to start, counted from 0.
        """
        self._adapter.set_epoch(epoch)

    def restore(self) -> None:
        """End the run: give torch's flags back, and undo all marks and pins."""
        self._adapter.close(completed=True)

    def __enter__(self) -> "PrecisionGuardPlugin":
        self._adapter.open()
        return self

    def __exit__(self, kind: object, exception: BaseException | None, traceback: object) -> None:
        self._adapter.close(completed=exception is None)

    def teardown(self) -> None:
        self.restore()

    def state_dict(self) -> dict[str, Any]:
        """Return the guard's state, for ``fabric.save(path, {"guard": guard, ...})``.

        Returns:
            The report, the pins and the scaler's state.
        """
        stock = self._adapter.precision
        return {**self._adapter.state_dict(), "precision": stock.state_dict() if stock else self._precision_state}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore the report, the pins and the scaler's state.

        Args:
            state_dict: What :meth:`state_dict` returned.
        """
        precision_state = state_dict.get("precision", {})
        if not isinstance(precision_state, dict):
            raise ValueError(f"The guard's saved state is damaged: precision is {precision_state!r}.")
        self._adapter.load_state_dict(state_dict)
        self._precision_state = precision_state
        self._load_precision_state()

    def _load_precision_state(self) -> None:
        if self._adapter.precision and self._precision_state:
            self._adapter.precision.load_state_dict(self._precision_state)
            self._precision_state = {}

    @property
    def scaler(self) -> GradScaler | None:
        """The gradient scaler of "16-mixed", once Fabric has used the plugin."""
        return getattr(self._adapter.precision, "scaler", None)

    def _bind(self, fabric: Fabric) -> None:
        was_plugged_in = fabric.strategy.precision is self
        if was_plugged_in:
            lightning_private.install_stock_precision(fabric, self._asked)
        self._adapter.bind(fabric, keeps_hooks=was_plugged_in)
        self.precision = fabric.strategy.precision.precision
        self._load_precision_state()

    def _stock_plugin(self) -> Precision:
        """Return the precision plugin that does the real work, after binding to the Fabric that is calling."""
        if fabric := lightning_private.fabric_calling(self):
            self._bind(fabric)
        if self._adapter.precision is None:
            raise RuntimeError("This plugin belongs to no Fabric yet. Pass it as Fabric(plugins=[guard]).")
        return self._adapter.precision

    convert_module = _handed_over("convert_module")
    module_init_context = _handed_over("module_init_context")
    tensor_init_context = _handed_over("tensor_init_context")
    forward_context = _handed_over("forward_context")
    convert_input = _handed_over("convert_input")
    convert_output = _handed_over("convert_output")
    pre_backward = _handed_over("pre_backward")
