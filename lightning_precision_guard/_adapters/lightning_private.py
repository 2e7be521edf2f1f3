"""Private Lightning names that the adapters rely on.

``tests/project/test_private_names.py`` says which one an upgrade broke.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import nn

from .._guard import is_fsdp1_wrapper
from .._utils.frames import calling_object
from .._utils.patching import assign, wrap
from .._utils.torch_private import demands_full_graph, without_compile
from .deepspeed_engine import is_engine

if TYPE_CHECKING:
    from lightning.fabric import Fabric
    from lightning.pytorch import Trainer


def logging_step(trainer: "Trainer") -> int:
    """Return the step that Lightning logs against. Unlike ``global_step``, it counts several optimizers once."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def _is_needed_in_replays(wrapper: nn.Module) -> bool:
    """Return whether a strategy's wrapper gathers the weights or casts, and so is a part of the step."""
    return is_fsdp1_wrapper(wrapper) or is_engine(wrapper)


def step_through_wrapper(trainer: "Trainer", method: str) -> Callable[..., Any] | None:
    """Return a function that calls a step as the strategy does, or None if a replay can call the step directly."""
    strategy = trainer.strategy
    if strategy.model is None or not _is_needed_in_replays(without_compile(strategy.model)):
        return None
    return partial(strategy._forward_redirection, strategy.model, trainer.lightning_module, method)


def on_any_exception(trainer: "Trainer", undo: ExitStack, handle: Callable[[BaseException | None], None]) -> None:
    """Call ``handle`` when a run fails: with the exception, or with None at an interrupted Trainer's teardown.

    ``on_exception`` is missed in spawned processes, under the Tuner, and after another callback's hook has raised.
    """

    def run_stage(method: Callable[[], Any]) -> Any:
        try:
            return method()
        except BaseException as error:
            handle(error)
            raise

    def tear_down(method: Callable[[], None]) -> None:
        if trainer.interrupted:
            handle(None)
        method()

    wrap(undo, trainer, "_run_stage", run_stage)
    wrap(undo, trainer, "_teardown", tear_down)


def on_saved_state(trainer: "Trainer", undo: ExitStack, key: str, load: Callable[[dict[str, Any]], None]) -> None:
    """Call ``load`` with a callback's state from the checkpoint that the Trainer restores.

    Older releases of Lightning give a callback its saved state only in ``fit``.
    """
    connector = trainer._checkpoint_connector

    def resume_end(method: Callable[[], None]) -> None:
        if state := (connector._loaded_checkpoint.get("callbacks") or {}).get(key):
            load(state)
        method()

    wrap(undo, connector, "resume_end", resume_end)


def before_metrics_compute(trainer: "Trainer", undo: ExitStack, call: Callable[[], None]) -> None:
    """Have ``call`` run at the end of a loader, before Lightning computes the logged torchmetrics objects.

    Lightning computes them before it calls any hook.
    """

    def epoch_end_reached(method: Callable[[], None]) -> None:
        call()
        method()

    wrap(undo, trainer._logger_connector, "epoch_end_reached", epoch_end_reached)


def callback_metrics(trainer: "Trainer") -> dict[str, Any]:
    """Return the dict behind ``trainer.callback_metrics``.

    The public property would first compute, and synchronise, the values that the user has logged so far.
    """
    return trainer._logger_connector._callback_metrics


def trainer_being_built() -> "Trainer | None":
    """Return the Trainer whose callback connector is on the stack, or None.

    Lightning passes nothing to the factory of an entry point.
    """
    connector = calling_object(lambda value: type(value).__name__ == "_CallbackConnector")
    trainer: Trainer | None = connector and connector.trainer
    return trainer


def callback_class(trainer: "Trainer") -> type:
    """Return ``Callback`` from the package that the Trainer came from."""
    cls: type = sys.modules[type(trainer._callback_connector).__module__].Callback
    return cls


def spare_given_list(trainer: "Trainer", added: Sequence[object]) -> None:
    """Keep the ``added`` callbacks out of the list that the caller passed to the Trainer.

    Lightning appends an entry point's callbacks to that very list, which a library may go on to save.
    """
    undo = ExitStack()

    def reorder(method: Callable[[list[Any]], list[Any]], given: list[Any]) -> list[Any]:
        undo.close()
        ordered = method(given)
        given[:] = [callback for callback in given if not any(callback is one for one in added)]
        return ordered

    wrap(undo, trainer._callback_connector, "_reorder_callbacks", reorder)


@contextmanager
def keeping_row_count(logger: Any) -> Iterator[None]:
    """Save the rows that the block logs to a CSVLogger apart from its other rows.

    CSVLogger numbers a row that has no step by counting its unsaved rows, so the guard's would shift the user's.
    """
    if not any(cls.__name__ == "CSVLogger" and "lightning" in cls.__module__ for cls in type(logger).__mro__):
        yield
        return
    with ExitStack() as undo:
        assign(undo, logger.experiment, "metrics", [])
        yield
        logger.experiment.save()


def fabric_being_built() -> "Fabric | None":
    """Return the Fabric whose constructor is on the stack, or None. It has its strategy, but no loggers yet."""
    fabric: Fabric | None = calling_object(is_fabric)
    return fabric


def fabric_calling(plugin: object) -> "Fabric | None":
    """Return the Fabric on the stack that has this precision plugin, or None.

    A precision plugin is given no reference to its Fabric, but is only ever called from one.
    """
    fabric: Fabric | None = calling_object(lambda value: is_fabric(value) and value._precision is plugin)
    return fabric


def is_fabric(value: object) -> bool:
    return any(cls.__name__ == "Fabric" for cls in type(value).__mro__)


def install_stock_precision(fabric: "Fabric", precision: str) -> None:
    """Give the Fabric the plugin that ``Fabric(precision=...)`` would have chosen for its device and strategy."""
    connector: Any = fabric._connector
    connector._precision_instance = None
    connector._precision_input = precision
    stock = connector._check_and_init_precision()
    connector.precision = stock
    fabric.strategy.precision = stock
    fabric._precision = stock


def is_fabric_module(cls: type) -> bool:
    return any(base.__name__ == "_FabricModule" for base in cls.__mro__)


def wrapper_class(fabric: "Fabric") -> type:
    """Return the class of the wrappers that ``fabric.setup`` returns, from the package that the Fabric came from."""
    home = next(sys.modules[cls.__module__] for cls in type(fabric).__mro__[::-1] if cls.__name__ == "Fabric")
    wrapper: type = home._FabricModule
    return wrapper


def models_set_up(fabric: "Fabric") -> int:
    return fabric._models_setup


def strategy_of(wrapper: nn.Module) -> Any:
    """Return the strategy of Fabric's wrapper, or None while the wrapper is still being built."""
    return vars(wrapper).get("_strategy") if "_fabric_module_initialized" in vars(wrapper) else None


def calls_directly(wrapper: Any) -> bool:
    """Return whether the module has no strategy wrapper, so that Fabric does not route methods through ``forward``."""
    return wrapper._forward_module is wrapper._original_module


def original_of(wrapper: nn.Module) -> nn.Module:
    """Return the user's module inside Fabric's wrapper, without running the wrapper's ``__getattr__``."""
    module: nn.Module = vars(wrapper)["_modules"]["_original_module"]
    return module


def strategy_wrapper_of(wrapper: nn.Module) -> nn.Module:
    """Return what Fabric's wrapper calls: the strategy's wrapper, or else the user's module."""
    module: nn.Module = vars(wrapper)["_modules"]["_forward_module"]
    return module


class _Passthrough(nn.Module):
    """A module that only calls its child, in place of a strategy's wrapper."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)


def bypassing_strategy(wrapper: Any) -> dict[str, Any]:
    """Return the attributes that make Fabric's wrapper call its module as a replay needs.

    With them there is no DDP, and no demand for ``fabric.backward``.
    """
    original = wrapper._original_module
    # Where the two differ, Fabric routes methods such as `training_step` through its autocast.
    outer = original if wrapper._forward_module is original else _Passthrough(original)
    inside_compile = without_compile(wrapper._forward_module)
    if _is_needed_in_replays(inside_compile):
        outer = inside_compile
    elif demands_full_graph(compiler := vars(wrapper._forward_module).get("dynamo_ctx")):
        outer = compiler(outer)  # This runs eagerly, and shows the search where no pin can go.
    modules = {"_forward_module": outer, "_original_module": original}
    return {"_modules": modules, "_register_backward_hook": lambda tensor: tensor}
