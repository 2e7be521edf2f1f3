"""Keeps a region's autograd nodes strict. Backward reads the flags when it runs, long after the region closed."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from operator import itemgetter
from typing import Any

from torch import Tensor
from torch.autograd import forward_ad
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node, saved_tensors_hooks

from .. import _flags
from .._flags.autocast import autocast_devices, switch_autocast
from .._flags.override import FlagOverride, overrides_lock
from .._policy import FP32
from .._utils.torch_private import (
    after_backward,
    current_backward_id,
    current_node,
    next_sequence_number,
    saved_tensor_hooks,
    sequence_number,
    wrapped_by_transform,
)

MakeMode = Callable[[], AbstractContextManager[Any]]
_PassKey = tuple[int, int]
"""The id of a backward pass, and that of a thread which runs nodes of it."""

_NO_BACKWARD = -1
_NODE_OF_EDGE = itemgetter(0)

# No derivative of these, of any order, has a matmul. Leaving them unhooked only saves time.
_ELEMENTWISE = frozenset(
    f"{name}Backward{variant}"
    for name in """Add Sub Rsub Mul Div Neg Pow Sqrt Rsqrt Reciprocal Abs Exp Log Sin Cos Tanh Sigmoid Relu Gelu Silu
    Elu Softmax LogSoftmax Clamp ClampMin ClampMax Where MaskedFill Sum Mean Max Min LinalgVectorNorm Trace View
    UnsafeView ReshapeAlias Expand Permute Transpose T Squeeze Unsqueeze Slice Select Index Split Unbind Cat Stack
    Diagonal DiagEmbed Clone ToCopy Alias""".split()  # noqa: SIM905
    for variant in range(3)
)


def hook_nodes(
    roots: Iterable[Node | None],
    first: int,
    *,
    older: Iterable[Node | None] = (),
    recomputes: bool = False,
    make_mode: MakeMode | None = None,
    caller: int | None = None,
) -> None:
    """Hook the autograd nodes of a region, so that each runs in FP32.

    Args:
        roots: The nodes of the region's results. The walk goes from them towards the inputs.
        first: This thread's sequence number when the region started. Nodes with a lower one are outside the region.
        older: Nodes at which to stop. Another thread may have numbered them, so their numbers may fall in the range.
        recomputes: Whether the region holds a checkpoint, whose recomputation any node can set off.
        make_mode: Makes a mode that a recomputation needs in order to match the forward pass.
        caller: The thread that is expected to call backward. The default is this one.
    """
    end = next_sequence_number()
    caller = caller or threading.get_ident()
    pending = list(roots)
    seen = set(older)
    while pending:
        node = pending.pop()
        if node is None or node in seen:
            continue
        if not first <= sequence_number(node) < end:
            continue
        seen.add(node)
        if recomputes or type(node).__name__ not in _ELEMENTWISE:
            runs_python = recomputes or isinstance(node, BackwardCFunction)
            node.register_prehook(partial(_enter_node, make_mode, runs_python, caller))
            node.register_hook(partial(_leave_node, caller))
        pending += map(_NODE_OF_EDGE, node.next_functions)


def nodes_of(tensors: Iterable[Tensor | None]) -> Iterator[Node | None]:
    """Yield the nodes that made these tensors and their tangents, at every level of ``torch.func``."""
    has_tangents = getattr(forward_ad, "_current_level", -1) >= 0
    for tensor in tensors:
        while tensor is not None:
            try:
                yield tensor.grad_fn
                if has_tangents:
                    yield from nodes_of([forward_ad.unpack_dual(tensor).tangent])
            except RuntimeError:  # torch refuses a batched tensor, and a view that an in-place write made invalid.
                pass
            tensor = wrapped_by_transform(tensor)


class _RunningNode:
    """The FP32 override, and the mode if one is needed, that last while one strict node runs in backward."""

    __slots__ = ("first", "flag_override", "make_mode", "mode", "runs_python")

    def __init__(self, make_mode: MakeMode | None, runs_python: bool) -> None:
        self.first = next_sequence_number()
        self.make_mode = make_mode
        self.runs_python = runs_python
        self.open()

    def open(self) -> None:
        self.flag_override = FlagOverride(FP32)
        self.mode = self.make_mode() if self.make_mode and self.runs_python else None
        if self.mode:
            self.mode.__enter__()

    def close(self) -> None:
        if self.mode:
            self.mode.__exit__(None, None, None)
        self.flag_override.release(untouched=not self.runs_python)


class _EndOfPassCallback:
    """A callback that restores the flags when a backward pass ends or fails.

    The autograd engine owns it, and drops it when the pass ends. No hook runs after a node that raises, so being
    dropped is then the only sign that the flags must be restored. The engine restores thread-local state, such as
    autocast and modes, after each node by itself.
    """

    def __init__(self, key: _PassKey, caller: int | None) -> None:
        self.key = key
        _running[key] = []
        if caller not in (None, threading.get_ident()):
            _flags.overdue[key] = partial(_end_pass_if_over, key, caller)

    def __call__(self) -> None:
        _end_pass(self.key)

    def __del__(self) -> None:
        _end_pass(self.key)


_running: dict[_PassKey, list[_RunningNode]] = {}


def _end_pass(key: _PassKey) -> None:
    """Release the override of each strict node of a pass that has not been left, as after an error."""
    with overrides_lock:  # If two threads end the same pass, the second waits until the flags are restored.
        for node in reversed(_running.pop(key, [])):
            node.flag_override.release()
        _flags.overdue.pop(key, None)


def _end_pass_if_over(key: _PassKey, caller: int | None) -> None:
    """End a pass if this is the thread that called it, and that thread is no longer in backward.

    CUDA's autograd thread drops a failed pass only some time after ``backward()`` has raised in its caller.
    """
    if threading.get_ident() == caller and current_backward_id() == _NO_BACKWARD:
        _end_pass(key)


def _running_nodes(caller: int | None = None) -> list[_RunningNode]:
    """Return the stack of strict nodes that this thread is running in the current pass, creating it on first use."""
    key = current_backward_id(), threading.get_ident()
    if key not in _running:
        after_backward(_EndOfPassCallback(key, caller))
    return _running.setdefault(key, [])


def _enter_node(make_mode: MakeMode | None, runs_python: bool, caller: int, _gradients: object) -> None:
    """Turn autocast and TF32 off for the node that is about to run. This is the node's pre-hook."""
    if devices := autocast_devices():
        switch_autocast(devices, False)
    _running_nodes(caller).append(_RunningNode(make_mode, runs_python))


def _leave_node(caller: int, produced: tuple[Tensor | None, ...], received: tuple[Tensor | None, ...]) -> None:
    """Restore the flags after a node has run, and hook the nodes that it has made. This is the node's hook."""
    nodes = _running_nodes()
    if not nodes:
        return
    running = nodes.pop()
    running.close()
    if next_sequence_number() > running.first:  # The node built a graph for double backward, which is strict too.
        node = current_node()
        older = [node, *(child for child, _ in node.next_functions), *nodes_of(received)]
        hook_nodes(nodes_of(produced), running.first, older=older, make_mode=running.make_mode, caller=caller)


def shield_outer_checkpoint(outermost: bool, own_mode: MakeMode | None) -> saved_tensors_hooks | None:
    """Return saved-tensor hooks for a region inside a checkpoint, or None if no such hooks are active.

    They keep the code around the region from turning strict when one of the region's nodes sets off its recomputation.
    An inner region that has a mode of its own suspends only that mode, as the checkpoint may be in the outer region.
    """
    hooks = saved_tensor_hooks()
    if hooks is None:
        return None
    pack, unpack = hooks
    if own_mode:
        unpack = partial(_unpack_unstrictly, None if outermost else own_mode, unpack)
    return saved_tensors_hooks(pack, unpack)


def _unpack_unstrictly(only: MakeMode | None, unpack: Callable[[Any], Tensor], packed: Any) -> Tensor:
    """Unpack a saved tensor with the running strict nodes suspended: those whose mode is ``only``, or all if None."""
    running = _running_nodes() if current_backward_id() != _NO_BACKWARD else []
    before = list(running)
    kept = [node for node in before if node.make_mode is not only] if only else []
    _run_only(running, kept)
    try:
        return unpack(packed)
    finally:
        _run_only(running, before)


def _run_only(running: list[_RunningNode], nodes: list[_RunningNode]) -> None:
    """Close all running nodes, and open ``nodes`` in their place."""
    while running:
        running.pop().close()
    for node in nodes:
        node.open()
        running.append(node)
