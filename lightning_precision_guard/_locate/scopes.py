"""Finds the functions and submodules that a step runs, and how much matmul work each does."""

import inspect
import os
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import CodeType, FrameType, FunctionType
from typing import Any

import torch
from torch import nn
from torch.utils.flop_counter import flop_registry

from .._records import Culprit
from .._replay.replayer import Replayer
from .._strict import functions, strict_state
from .._strict.modules import plain_name
from .._utils.torch_private import current_backward_id, demands_full_graph
from .._utils.user_code import FRAMEWORKS, find_functions, is_installed, origin_of
from .pins import display_name

_TORCH = os.path.dirname(torch.__file__) + os.sep
_TORCH_FUNCTIONS = (torch.functional.__file__, nn.functional.__file__)
_FRAMEWORKS = tuple(f"{os.sep}{name}{os.sep}" for name in FRAMEWORKS)

# Operations with a matmul inside that torch's flop counter does not know.
_HIDDEN_WORK: dict[str, Callable[..., int]] = {
    "_euclidean_dist": lambda out, a, *rest: 2 * out.numel() * a.shape[-1],
    "affine_grid_generator": lambda out, theta, *rest: 2 * out.numel() * theta.shape[-1],
    "_trilinear": lambda out, a, weight, *rest: 2 * len(a) * weight.numel(),
    "mkldnn_rnn_layer": lambda out, x, w, u, *rest: 2 * x.numel() // x.shape[-1] * (w.numel() + u.numel()),
    "_cudnn_rnn": lambda out, x, weights, *rest: 2 * x.numel() // x.shape[-1] * sum(w.numel() for w in weights),
    "_scaled_dot_product_flash_attention_for_cpu": lambda out, q, k, *rest: 4 * q.numel() * k.shape[-2],
}

Key = int | str
"""A submodule's name, or the id of a function's code. Code objects themselves are equal across files."""


@dataclass(eq=False)
class Scope:
    """A function, a submodule, or a family of like submodules, that can be pinned as one."""

    culprit: Culprit
    keys: frozenset[Key]
    work: int
    rank: tuple[int, ...] = ()
    """Among scopes of equal work, the one that is easiest to act on comes first."""
    module: nn.Module | None = None
    defined_by: Callable[..., Any] | None = None


@dataclass
class Profile:
    """The distinct call stacks of a step, innermost scope first."""

    work: Counter[tuple[Key, ...]] = field(default_factory=Counter)
    operations: Counter[tuple[Key, ...]] = field(default_factory=Counter)
    strict_work: int = 0
    in_full_graph: set[Key] = field(default_factory=set)
    """The scopes inside code compiled with ``fullgraph=True``, where no strict region can stand."""
    call_sites: dict[str, tuple[str, int]] = field(default_factory=dict)

    @property
    def total_work(self) -> int:
        return self.work.total() + self.strict_work

    def stacks_in(self, scopes: Sequence[Scope]) -> list[tuple[Key, ...]]:
        keys = frozenset().union(*(scope.keys for scope in scopes))
        return [stack for stack in self.operations if not keys.isdisjoint(stack)]

    def work_in(self, scopes: Sequence[Scope]) -> int:
        return sum(self.work[stack] for stack in self.stacks_in(scopes))

    def fast_share(self, scopes: Sequence[Scope]) -> float | None:
        return (self.work.total() - self.work_in(scopes)) / self.total_work if self.total_work else None


class Profiler:
    """Reads the Python stack at each forward operation of a replay."""

    def __init__(self, roots: Sequence[nn.Module]) -> None:
        self.profile = Profile()
        self._roots = roots
        named = [(plain_name(name), module) for root in reversed(roots) for name, module in root.named_modules()]
        self.modules = {name: module for name, module in named if name}
        self._names = {id(module): name for name, module in named if name}
        self._code: dict[int, CodeType] = {}
        self._globals: dict[int, dict[str, Any]] = {}

    def observe(self, operator: Any, args: Any, kwargs: Any, result: Any) -> None:
        if current_backward_id() != -1:
            return
        if strict_state.thread.regions:
            self.profile.strict_work += _work(operator, args, kwargs, result)
        else:
            self.profile.operations[stack := self._stack()] += 1
            self.profile.work[stack] += _work(operator, args, kwargs, result)

    def _stack(self) -> tuple[Key, ...]:
        keys: list[Key] = []
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and frame.f_code is not Replayer.run.__code__:
            code = frame.f_code
            name = None
            if code.co_name in ("forward", "update", "compute") and code.co_argcount:
                name = self._names.get(id(frame.f_locals.get(code.co_varnames[0])))
            if code.co_filename.startswith(f"{_TORCH}_dynamo"):
                if demands_full_graph(frame.f_locals.get("self")):
                    self.profile.in_full_graph.update(keys)
            elif name is not None:
                keys.append(name)
                self.profile.call_sites.setdefault(name, _call_site(frame))
            elif _is_markable(frame):
                keys.append(id(code))
                self._code[id(code)], self._globals[id(frame.f_globals)] = code, frame.f_globals
            frame = frame.f_back
        return tuple(dict.fromkeys(keys))

    def scopes(self, entry: Callable[..., Any], with_entry: bool) -> list[Scope]:
        """The scopes under ``entry``, those with the least work first, and so each before the scopes around it."""
        profile, work, operations, depth = self.profile, Counter[Key](), Counter[Key](), dict[Key, int]()
        for stack, count in profile.operations.items():
            for position, key in enumerate(stack):
                work[key] += profile.work[stack]
                operations[key] += count
                depth.setdefault(key, len(stack) - position)
        roots = [entry, *self._roots, *self._globals.values()]
        alive = find_functions(roots, lambda function: id(function.__code__) in operations)
        by_code = {id(function.__code__): function for function in alive}
        if not with_entry:
            by_code.pop(id(getattr(inspect.unwrap(entry), "__code__", None)), None)
        scopes = []
        for key in operations:
            if isinstance(key, str):
                scope = self._module_scope(key)
            elif key in by_code and (work[key] or self._code[key].co_filename not in _TORCH_FUNCTIONS):
                scope = self._function_scope(by_code[key])
            else:
                continue
            scope.work, scope.rank = work[key], (*scope.rank, operations[key], -depth[key])
            scopes.append(scope)
        return sorted(scopes, key=lambda scope: (scope.work, scope.rank))

    def _module_scope(self, name: str) -> Scope:
        module = self.modules[name]
        method = inspect.unwrap(getattr(type(module), "update", None) or type(module).forward)
        code = getattr(method, "__code__", None)
        if code is None or code.co_filename.startswith(_TORCH):  # The user's line tells more than one of torch.nn's.
            place, method = self.profile.call_sites[name], None
        else:
            place = code.co_filename, code.co_firstlineno
        return Scope(Culprit(name, *place, "module", name), frozenset([name]), 0, (0,), module, method)

    def _function_scope(self, function: FunctionType) -> Scope:
        code = function.__code__
        is_roots = any(getattr(type(root), code.co_name, None) is function for root in self._roots)
        ease = 3 if is_roots else 1 + code.co_name.startswith("_") if is_installed(code.co_filename) else 0
        return Scope(function_culprit(function), frozenset([id(code)]), 0, (ease,), defined_by=function)


def function_culprit(function: FunctionType) -> Culprit:
    code = function.__code__
    path: str | None = f"{function.__module__}.{function.__qualname__}".replace("__mp_main__", "__main__")
    try:
        if inspect.unwrap(functions.resolve(str(path), [function])) is not inspect.unwrap(function):
            path = None
    except ValueError:
        path = None
    return Culprit(display_name(function), code.co_filename, code.co_firstlineno, "function", path)


def _is_plumbing(file: str) -> bool:
    if origin_of(file) == "library":
        return any(name in file for name in _FRAMEWORKS) or file.endswith(f"torchmetrics{os.sep}metric.py")
    return origin_of(file) != "user"


def _is_markable(frame: FrameType) -> bool:
    code = frame.f_code
    if code.co_filename in _TORCH_FUNCTIONS:  # Such as cdist, where the user's code calls it.
        return frame.f_back is not None and not frame.f_back.f_code.co_filename.startswith(_TORCH)
    return not _is_plumbing(code.co_filename) and not code.co_flags & inspect.CO_GENERATOR


def _call_site(frame: FrameType) -> tuple[str, int]:
    caller: FrameType | None = frame
    while caller is not None and _is_plumbing(caller.f_code.co_filename):
        caller = caller.f_back
    return (caller or frame).f_code.co_filename, (caller or frame).f_lineno


def _work(operator: Any, args: Any, kwargs: Any, result: Any) -> int:
    packet = operator.overloadpacket
    if packet in flop_registry:
        return int(flop_registry[packet](*args, **kwargs, out_val=result))
    hidden = _HIDDEN_WORK.get(packet.__name__)
    return hidden(result, *args) if hidden else 0
