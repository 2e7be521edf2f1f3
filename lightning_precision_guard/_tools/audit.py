"""Is this call safe in reduced precision? The guard's check, with no Trainer."""

import os
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from .._adapters.replay_overrides import overrides
from .._check.check import CheckResult, run_check
from .._check.failure_file import load_failure, random_state_in
from .._check.formats import format_name, half_weight_type
from .._check.message import describe
from .._emulator import emulate_tf32
from .._flags.autocast import HALF_DTYPES, autocast_dtype
from .._flags.device_state import has_tf32, precision_state
from .._flags.override import overriding
from .._guard.report_writer import ReportWriter
from .._guard.state import GuardState
from .._options import Options
from .._policy import TF32, Policy, as_policy
from .._replay.rng import RandomState
from .._replay.signals import signals_deferred
from .._replay.step import Call, Position, ReplayOptions, Step, StepPrecision
from .._report.report import Report
from .._utils.containers import is_tensor, replace_leaves
from .._utils.distributed import Aborted, RankGroup
from .._utils.errors import is_cuda_error
from .._utils.nearby import objects_near

_AUTOCAST_WORDS = {
    **dict.fromkeys(("bf16", "bfloat16", "bf16-mixed", True, torch.bfloat16), torch.bfloat16),
    **dict.fromkeys(("fp16", "float16", "16-mixed", torch.float16), torch.float16),
}
_STEP_METHODS = {
    "train": "training_step",
    "validate": "validation_step",
    "test": "test_step",
    "predict": "predict_step",
}
_STEP_COMPARES: dict[str, Any] = {"train": "loss", "validate": "logs", "test": "logs", "predict": "outputs"}


def audit(
    fn: Callable[..., Any],
    /,
    *args: Any,
    autocast: torch.dtype | str | bool | None = None,
    loss_tolerance: float | None = None,
    grad_tolerance: float | None = None,
    metric_tolerance: float | bool | str | Mapping[str, float | bool | str] | None = None,
    **kwargs: Any,
) -> Report:
    """Run ``fn(*args, **kwargs)`` under TF32 and in strict FP32, compare the two, and name any culprit.

    It uses real TF32 where the device has it and the emulator elsewhere. The gradient is compared too, if a weight or
    an argument requires one. What the call writes is put back, as after any replay. If ``fn`` itself takes an argument
    with one of the names below, bind it with :func:`functools.partial`.

    Args:
        fn: Any callable or module.
        *args: The positional arguments of ``fn``.
        autocast: ``torch.bfloat16`` or ``torch.float16`` tests autocast instead of TF32, as does a call from inside
            ``torch.autocast``.
        loss_tolerance: The relative error allowed in a result that is one number. The default is 0.1.
        grad_tolerance: The same for the gradient. The default is 0.1 for TF32 and 0.3 for autocast.
        metric_tolerance: The same for any other result. The default is 0.05. It also takes "off", or a mapping from
            names or globs, such as {"output.logits": 0.02, "output.ids": "off"}.
        **kwargs: The keyword arguments of ``fn``.

    Returns:
        A report with one check, and the culprits if the call diverges. If no check could be made, its ``skipped``
        says why.

    Examples:
        >>> import torch
        >>> from lightning_precision_guard import audit
        >>> def nearest(points):
        ...     return torch.cdist(points + 0.1, points).min(1).values.mean()
        >>> points = torch.rand(64, 3)
        >>> audit(nearest, points).diverged, audit(nearest, points + 100).diverged
        (False, True)
    """
    if not callable(fn):
        raise TypeError(f"audit takes a function or a module, not {fn!r}.")
    word = autocast.strip().lower() if isinstance(autocast, str) else autocast
    if word and word not in _AUTOCAST_WORDS:
        raise ValueError(f"autocast={autocast!r} is not valid. Choose from torch.bfloat16, torch.float16 and None.")
    options = Options.parse(locals())
    half = _AUTOCAST_WORDS[word] if word else autocast_dtype()
    return _audit(_describe(fn, args, kwargs, half), as_policy("fp32" if half else TF32), options)


def assert_precision_safe(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    """Assert that :func:`audit`, given the same arguments, finds the call safe.

    Args:
        fn: Any callable or module.
        *args: The positional arguments of ``fn``.
        **kwargs: The options of :func:`audit`, and the keyword arguments of ``fn``.

    Raises:
        AssertionError: If the call diverges, or could not be checked.

    Examples:
        >>> import torch
        >>> from lightning_precision_guard import assert_precision_safe
        >>> assert_precision_safe(torch.nn.Linear(16, 4), torch.randn(8, 16))
    """
    __tracebackhide__ = True
    report = audit(fn, *args, **kwargs)
    if report.diverged or not report.checks:
        raise AssertionError(str(report))


def replay_failure(
    path: str | os.PathLike[str], *modules: nn.Module, fn: Callable[..., Any] | None = None, weights_only: bool = True
) -> Report:
    """Load a step that ``save_failure=True`` saved, and audit it.

    Args:
        path: The ``precision_failure.pt`` that the warning named.
        modules: The LightningModule, or the modules in the order in which Fabric set them up. They get the saved
            weights and keep them, so that you can go on debugging.
        fn: The watched function, for Fabric. The default is the first module's step, or else its ``forward``.
        weights_only: Pass False only for a file that you trust, whose batch holds your own classes.

    Returns:
        The report of the audit.

    Examples:
        >>> import torch, warnings
        >>> from lightning_precision_guard import LoopGuard, replay_failure
        >>> model = torch.nn.Linear(3, 3)
        >>> def loss_of(points):
        ...     return torch.cdist(model(points) + 100, points + 100).min(1).values.mean()
        >>> with warnings.catch_warnings(record=True), LoopGuard(model, emulate=True, save_failure=True) as guard:
        ...     for _ in range(3):
        ...         guard.watch(loss_of)(torch.rand(64, 3)).backward()
        >>> replay_failure("precision_failure.pt", model, fn=loss_of).diverged
        True
    """
    saved = load_failure(path, weights_only)
    if len(modules) != len(saved["weights"]):
        raise ValueError(f"{os.fspath(path)} holds {len(saved['weights'])} modules, and {len(modules)} were given.")
    for module, weights, modes in zip(modules, saved["weights"], saved["training"], strict=True):
        module.load_state_dict(weights)
        for part, training in zip(module.modules(), modes, strict=False):
            part.training = training
    step_method = getattr(modules[0], _STEP_METHODS[saved["stage"]], None) if modules and fn is None else None
    device = _device_of(modules)
    training = saved["stage"] == "train"
    arguments = (saved["args"], saved["kwargs"])
    args, kwargs = replace_leaves(arguments, lambda leaf: leaf.to(device) if is_tensor(leaf) else leaf)
    autocast = None if half_weight_type(modules) else saved["half"]
    step = _describe(fn or step_method or modules[0], args, kwargs, autocast)
    compares: Any = "result" if step_method is None else _STEP_COMPARES[saved["stage"]]
    step = replace(
        step,
        call=replace(step.call, needs_grad=training, compares=compares),
        position=Position(saved["stage"], saved["step"]),
        modules=modules,
        precision=replace(step.precision, line_search=saved["line_search"]),
    )
    own_random_state = RandomState.capture(device)
    try:
        random_state_in(saved, device).restore()
        return _audit(step, as_policy(saved["policy"]), Options())
    finally:
        own_random_state.restore()


def _describe(fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any], autocast: torch.dtype | None) -> Step:
    """Build a step for the call, with the modules found in the function, its arguments and the names that it uses."""
    nearby = objects_near(fn, args, kwargs)
    modules = list({id(value): value for value in nearby if isinstance(value, nn.Module)}.values())
    device = _device_of(nearby)
    half_inputs = (value.dtype for value in nearby if is_tensor(value) and value.dtype in HALF_DTYPES)
    context: Any = partial(torch.autocast, device.type, autocast) if autocast else nullcontext
    call = Call(fn, args, kwargs, needs_grad=torch.is_grad_enabled(), context=context)
    precision = StepPrecision(
        half=autocast or half_weight_type(modules) or next(half_inputs, None),
        scale_loss=(lambda loss: loss * 1024.0) if autocast == torch.float16 else None,
    )
    return Step(call, Position("train"), modules, device, precision, ReplayOptions(overrides=overrides))


def _device_of(values: Any) -> torch.device:
    tensors = [value for value in values if is_tensor(value)]
    tensors += [t for value in values if isinstance(value, nn.Module) for t in (*value.parameters(), *value.buffers())]
    return next((tensor.device for tensor in tensors if not tensor.is_cpu), torch.device("cpu"))


@signals_deferred()
def _audit(step: Step, policy: Policy, options: Options) -> Report:
    """Check a step once under a policy, and return the report."""
    options = replace(options, on_divergence="warn")  # An audit cures nothing.
    emulated = not has_tf32(step.device) and "tf32" in (policy.matmul, policy.conv)
    state = GuardState()
    writer = ReportWriter(state)
    with emulate_tf32(policy) if emulated else overriding(policy):
        writer.set_precision_state(precision_state(step.device), emulated)
        result = _check_once(step, options, format_name(step.precision.half, emulated))
    if isinstance(result, str):
        writer.add_skip(result)
    elif result.check is None:
        writer.add_skip("the call returned no tensor and no number to compare")
    else:
        writer.add_check(result.check)
        writer.update_unchecked(result.unchecked, outdated=())
        if result.divergence:
            function = step.call.function
            name = getattr(function, "__name__", type(function).__name__)
            writer.set_diverged(describe(result.divergence, options, subject=name))
            writer.add_cause(result.divergence.search, keeps_earlier=False)
    return state.report


def _check_once(step: Step, options: Options, format: str) -> CheckResult | str:
    """Return the result of a check, or the reason why none can be made.

    A call that raises only in reduced precision diverges. If it raises in FP32 too, its error propagates.
    """
    check = partial(run_check, step, RankGroup(), options, format, confirms="single")
    try:
        return check()
    except Aborted as aborted:
        if is_cuda_error(aborted.__cause__):
            raise (aborted.__cause__ or aborted) from None
        if aborted.out_of_memory or not aborted.is_from_user_code:
            return aborted.reason
        try:
            return check(failure=aborted.__cause__)
        except Aborted as again:
            raise (again.__cause__ or again) from None
