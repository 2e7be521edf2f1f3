"""Tells, for each operator of a replay, the lines, functions and submodules that it runs in."""

import inspect
import os
import sys
from collections.abc import Mapping, Sequence
from types import CodeType, FrameType, SimpleNamespace
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import nn

from .._recording.entries import CallerFrame
from .._recording.playback import Playback
from .._replay.gradients import Backward
from .._replay.replayer import Replayer
from .._strict.module_names import plain_name
from .._utils.torch_private import current_node, demands_full_graph, next_sequence_number, sequence_number
from .._utils.user_code import Function, is_plumbing

TORCH = os.path.dirname(torch.__file__) + os.sep
TORCH_FUNCTIONS = (torch.functional.__file__, nn.functional.__file__)
_ENDS = (Replayer.run.__code__, Backward.engine.__code__)


class Line(NamedTuple):
    """A line of code that is running."""

    function: Function
    number: int


Key = Function | Line | str
"""A function, a line or a submodule's name. Keys mean the same on every rank."""
Stack = tuple[Key, ...]
"""The keys that an operator runs in, the innermost first."""


class _CodeTraits(NamedTuple):
    """What is worked out once about a function's code."""

    function: Function
    has_lines: bool
    """Whether it is the user's or a library's, and not that of torch or of a framework."""
    is_torch_function: bool
    may_enter_module: bool
    is_compiler: bool
    is_end: bool
    is_playback: bool


class CallStacks:
    """A reader of each operator's Python stack. A backward operator gets the stack of its forward operator."""

    def __init__(self, roots: Sequence[nn.Module]) -> None:
        named = [(plain_name(name), module) for root in reversed(roots) for name, module in root.named_modules()]
        self.modules = {name: module for name, module in named if name}
        self._names = {id(module): name for name, module in named if name}
        self._alive: list[CodeType] = []  # Kept alive, so that no other code object reuses their ids.
        self.globals: dict[int, dict[str, Any]] = {}
        self.in_full_graph: set[Key] = set()
        """The keys inside code compiled with ``fullgraph=True``, which cannot hold a strict region."""
        self._kinds: dict[int, _CodeTraits | None] = {}
        self._by_node: dict[int, Stack] = {}
        self.runs_python = True
        """False if the latest operator came straight from an autograd node."""

    def current(self) -> Stack:
        """Return the stack of the operator that is running. Call it from a selector or an observer."""
        stack = self._of_frames()
        node = current_node()
        self.runs_python = node is None or bool(stack)
        if node is not None:
            forward = self._by_node.get(sequence_number(node), ())
            # A checkpoint repeats a forward function, so the two stacks overlap. A custom backward does not.
            if stack and stack[-1] in forward:
                forward = forward[forward.index(stack[-1]) + 1 :]
            stack += forward
        if (number := next_sequence_number() - 1) not in self._by_node:
            self._by_node[number] = stack
        return stack

    def start_replay(self) -> None:
        self._by_node.clear()

    def _of_frames(self) -> Stack:
        keys: list[Key] = []
        kinds = self._kinds
        frame: FrameType | None = sys._getframe(2)
        while frame is not None:
            code = id(frame.f_code)
            if kind := kinds[code] if code in kinds else self._learn(frame):
                if kind.is_end:
                    break
                if kind.is_playback:
                    frame = _as_frames(frame.f_locals["self"].caller_frames())
                    continue
                if kind.has_lines:
                    keys += (Line(kind.function, frame.f_lineno),)
                name = kind.may_enter_module and self._names.get(id(frame.f_locals.get(frame.f_code.co_varnames[0])))
                if kind.has_lines and not (name and frame.f_code.co_name in ("forward", "update", "compute")):
                    keys += (kind.function,)
                if name:
                    keys += (name,)
                # A torch function such as cdist is a key only where code outside torch calls it.
                if kind.is_torch_function and frame.f_back and not frame.f_back.f_code.co_filename.startswith(TORCH):
                    keys += (kind.function,)
                if kind.is_compiler and demands_full_graph(frame.f_locals.get("self")):
                    self.in_full_graph.update(keys)
            frame = frame.f_back
        return tuple(keys)

    def _learn(self, frame: FrameType) -> _CodeTraits | None:
        """Classify a frame's code and cache the answer, which is None for code that adds nothing to a stack."""
        code = frame.f_code
        file = frame.f_code.co_filename
        has_lines = not is_plumbing(file)
        # These are the methods that `strict_modules` marks.
        is_public = has_lines and not code.co_name.startswith(("_", "<")) and not hasattr(nn.Module, code.co_name)
        is_method = code.co_name in ("forward", "update", "compute") or (
            is_public and code.co_varnames[:1] != () and _is_method(frame)
        )
        kind = _CodeTraits(
            Function.of(code),
            has_lines,
            is_torch_function=file in TORCH_FUNCTIONS,
            may_enter_module=is_method and code.co_argcount > 0 and not code.co_flags & inspect.CO_GENERATOR,
            is_compiler=file.startswith(f"{TORCH}_dynamo"),
            is_end=any(code is end for end in _ENDS),
            is_playback=code is Playback.play.__code__,
        )
        self._alive.append(code)
        _, *traits = kind
        self._kinds[id(code)] = kind if any(traits) else None
        if has_lines or kind.is_torch_function:
            self.globals[id(frame.f_globals)] = frame.f_globals
        return self._kinds[id(code)]


def _as_frames(recorded: Sequence[CallerFrame]) -> Any:
    """Return the innermost of a chain of objects that read as the frames of a recorded stack did."""
    frame = None
    for code, line, scope, owner, _ in reversed(recorded):
        variables = {"self": owner}
        frame = SimpleNamespace(f_code=code, f_lineno=line, f_globals=scope, f_locals=variables, f_back=frame)
    return frame


def _is_method(frame: FrameType) -> bool:
    return hasattr(type(frame.f_locals.get(frame.f_code.co_varnames[0])), frame.f_code.co_name)


def is_line(key: Key) -> TypeGuard[Line]:
    return type(key) is Line


def lines_of(stack: Stack) -> list[Line]:
    return [key for key in stack if is_line(key)]


class Selection:
    """A selector for the operators inside any of ``keys``, or with ``inverts``, for all others."""

    def __init__(self, stacks: CallStacks, keys: frozenset[Key], inverts: bool = False) -> None:
        self._stacks = stacks
        self._keys = keys
        self._inverts = inverts
        stacks.start_replay()

    def __call__(self, operator: Any) -> bool:
        is_selected = self._keys.isdisjoint(self._stacks.current()) == self._inverts
        # The engine casts a gradient to the type of its tensor, which lies outside and which no pin would change.
        return is_selected and (self._stacks.runs_python or operator is not torch.ops.aten._to_copy.default)


class Confinement:
    """Gives the 16-bit type in which an operator outside ``keys`` rounded as trained, so that it does so again.

    Otherwise one float32 result widens all that follows it, and the code that gives it seems to be at fault.
    """

    def __init__(
        self, stacks: CallStacks, keys: frozenset[Key], roundings: Mapping[tuple[Stack, Any], torch.dtype]
    ) -> None:
        self._stacks = stacks
        self._keys = keys
        self._roundings = roundings

    def __call__(self, operator: Any) -> torch.dtype | None:
        stack = self._stacks.current()
        is_outside = self._stacks.runs_python and self._keys.isdisjoint(stack)
        return self._roundings.get((stack, operator)) if is_outside else None
