"""Finds the functions, submodules and lines that a step runs, and how much matmul work each does."""

import inspect
import linecache
import math
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate, pairwise
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.flop_counter import flop_registry

from .._replay.exact_operators import is_exact
from .._replay.upcast_operators import half_among
from .._report.records import Culprit
from .._strict import float8, functions, strict_state
from .._strict.code_swaps import codes_in
from .._strict.mark_registry import runs_later
from .._strict.module_names import matching
from .._utils.dispatcher import Arguments, Keywords, Operator
from .._utils.torch_private import current_backward_id
from .._utils.user_code import Function, find_functions, is_installed
from .pinner import display_name
from .stacks import TORCH, TORCH_FUNCTIONS, CallStacks, Key, Line, Stack, is_line, lines_of

SAME_SHARE = 0.02
_MOST_SOURCE_LINES = 200
_CAST_IN_SOURCE = re.compile(r"half|float16|dtype|\.(to|type|type_as)\(", re.IGNORECASE)
# Operations with a matmul inside that torch's flop counter does not know.
_HIDDEN_WORK: dict[str, Callable[..., int]] = {
    **dict.fromkeys(
        ("addmm_", "baddbmm_", "addbmm", "addbmm_", "_addmm_activation"),
        lambda out, addend, a, b, *rest: 2 * a.numel() * b.shape[-1],
    ),
    "_euclidean_dist": lambda out, a, *rest: 2 * out.numel() * a.shape[-1],
    "affine_grid_generator": lambda out, theta, *rest: 2 * out.numel() * theta.shape[-1],
    "_trilinear": lambda out, a, weight, *rest: 2 * len(a) * weight.numel(),
    "mkldnn_rnn_layer": lambda out, x, w, u, *rest: 2 * x.numel() // x.shape[-1] * (w.numel() + u.numel()),
    "_cudnn_rnn": lambda out, x, weights, *rest: 2 * x.numel() // x.shape[-1] * sum(w.numel() for w in weights),
    "_scaled_dot_product_flash_attention_for_cpu": lambda out, q, k, *rest: 4 * q.numel() * k.shape[-2],
}


@dataclass(eq=False)
class Scope:
    """A function, a submodule, or a family of like submodules, that can be pinned as one."""

    culprit: Culprit
    keys: frozenset[Key]
    work: int
    rank: tuple[int, ...] = ()
    """The sort key among scopes of equal work. The one that is easiest to act on comes first."""
    module: nn.Module | None = None
    defined_by: Callable[..., Any] | None = None

    @property
    def is_torch_layer(self) -> bool:
        """Whether it is one of torch's own layers, which have no line to blame or to pin."""
        return self.module is not None and self.defined_by is None

    @property
    def source(self) -> str:
        if code := getattr(self.defined_by, "__code__", None):
            with suppress(OSError):
                return "".join(inspect.getsourcelines(code)[0][:_MOST_SOURCE_LINES])
        return linecache.getline(self.culprit.file, self.culprit.line)


@dataclass
class WorkCount:
    """An observer that counts the forward pass's matmul and convolution work."""

    fast: int = 0
    strict: int = 0

    def __call__(self, operator: Operator, args: Arguments, kwargs: Keywords, result: Any) -> None:
        work = _work(operator, args, kwargs, result) if _is_forward() else 0
        if strict_state.thread.open_regions:
            self.strict += work
        else:
            self.fast += work

    @property
    def fast_share(self) -> float | None:
        return self.fast / (self.fast + self.strict) if self.fast + self.strict else None


class Size(NamedTuple):
    """How much of a step runs inside a key. Of keys that are otherwise equal, the innermost sorts first."""

    work: int
    operations: int
    negated_depth: int


class Profile:
    """The distinct call stacks of a step, in the order of their first use. Its :meth:`observe` fills it in."""

    def __init__(self, roots: Sequence[nn.Module]) -> None:
        self._roots = roots
        self.stacks = CallStacks(roots)
        self.modules = self.stacks.modules
        self.work = Counter[Stack]()
        self.operations = Counter[Stack]()
        self.rounders: dict[Stack, str] = {}
        """The name of each stack's first matmul or the like, or else of its first operator that gives 16 bits."""
        self.casts: set[Stack] = set()
        """The stacks at which 16-bit values are made from other types, by a cast in the code or by autocast."""
        self.written_casts: set[Stack] = set()
        """Those of the casts that can change a value, and that their line spells out."""
        self.half_roundings: dict[tuple[Stack, Operator], torch.dtype] = {}
        """The type of each operator's result, where that is rounded to 16 bits."""
        self._last_is_half: dict[Stack, bool] = {}
        """Whether the last forward result of each stack has 16 bits. The stack that ran last comes last."""
        self.functions: dict[Function, FunctionType] = {}
        """For each piece of code, its live function, or the function in whose body it is defined."""
        self._call_lines: dict[Key, Line] = {}

    def observe(self, operator: Operator, args: Arguments, kwargs: Keywords, result: Any) -> None:
        stack = self.stacks.current()
        if strict_state.thread.open_regions or not stack or not self.stacks.runs_python:
            return
        work = _work(operator, args, kwargs, result)
        half = half_among([result])
        is_half = half and not operator.is_view
        is_first_forward_work = work and _is_forward() and not self.work[stack]
        is_first_rounding = (work or is_half) and stack not in self.rounders
        if is_half and not half_among(arg for arg in args if not isinstance(arg, torch.dtype)):
            self.casts.add(stack)
            if _is_written_cast(stack, args, result):
                self.written_casts.add(stack)
        elif is_first_forward_work or is_first_rounding:
            self.rounders[stack] = operator.overloadpacket.__name__
        if half and is_half and not _is_exact(operator, args):
            self.half_roundings[stack, operator] = half
        if _is_forward():
            self._last_is_half.pop(stack, None)
            self._last_is_half[stack] = bool(half)
        self.operations[stack] += 1
        self.work[stack] += work if _is_forward() else 0

    @property
    def total_work(self) -> int:
        return self.work.total()

    def stacks_in(self, keys: Iterable[Key]) -> list[Stack]:
        wanted = frozenset(keys)
        return [stack for stack in self.operations if not wanted.isdisjoint(stack)]

    def work_in(self, keys: Iterable[Key]) -> int:
        return sum(self.work[stack] for stack in self.stacks_in(keys))

    def gives_half(self, keys: Iterable[Key]) -> bool:
        """Return whether the last result that is computed inside these keys has 16 bits."""
        wanted = frozenset(keys)
        found = (is_half for stack, is_half in reversed(self._last_is_half.items()) if not wanted.isdisjoint(stack))
        return next(found, False)

    def keys_named(self, culprit: Culprit) -> list[Key]:
        """Return the keys of the function, or of the submodules, that a culprit names."""
        if culprit.kind == "module":
            return list(matching(culprit.name, self.modules))
        return [key for key in self.functions if (key.file, key.line) == (culprit.file, culprit.line)]

    def lines_in(self, scopes: Sequence[Scope]) -> set[Line]:
        """Return the lines inside these scopes, and for one of torch's layers or functions the line that calls it."""
        keys = keys_of(scopes)
        lines = set[Line]()
        for stack in self.stacks_in(keys):
            last = max(place for place, key in enumerate(stack) if key in keys)
            lines.update(lines_of(stack[:last]) or lines_of(stack)[:1])
        return lines

    def callers(self, keys: Collection[Key], only_users: bool = False) -> list[Line]:
        """Return the nearest lines at or around these keys. ``only_users`` skips the lines of libraries."""
        found: list[Line] = []
        for stack in self.stacks_in(keys):
            first = min(place for place, key in enumerate(stack) if key in keys)
            lines = lines_of(stack[first:])
            if only_users:
                lines = [line for line in lines if not is_installed(line.function.file)]
            found += lines[:1]
        return list(dict.fromkeys(found))

    @property
    def negligible_work(self) -> float:
        """The difference in work up to which two fixes are equally cheap, so that the easier one wins."""
        return SAME_SHARE * self.total_work

    def sizes(self) -> dict[Key, Size]:
        """Return the size of each key, in the order of their first use."""
        sizes: dict[Key, Size] = {}
        for stack, count in self.operations.items():
            outermost_positions = {key: position for position, key in enumerate(stack)}
            for key, position in outermost_positions.items():
                size = sizes.get(key, Size(0, 0, position - len(stack)))
                sizes[key] = Size(size.work + self.work[stack], size.operations + count, size.negated_depth)
        return sizes

    def cheap_lines(self, share: float) -> frozenset[Key]:
        """Return the lines with the least work, as many as together do at most ``share`` of the step's work."""
        sizes = self.sizes()
        lines = sorted((key for key in sizes if is_line(key)), key=sizes.__getitem__)
        totals = accumulate(sizes[line].work for line in lines)
        return frozenset(line for line, total in zip(lines, totals, strict=True) if total <= share * self.total_work)

    def scopes(self, entry: Callable[..., Any]) -> list[Scope]:
        """Return the step's scopes in order of work, so that each comes before the scopes around it."""
        sizes = self.sizes()
        roots = [entry, *self._roots, *self.stacks.globals.values()]
        own = _live_functions({key.function if is_line(key) else key for key in sizes}, roots)
        holders = {Function.of(inner): outer for outer in own.values() for inner in codes_in(outer.__code__)}
        self.functions = holders | own
        for stack in self.operations:
            for key, outer in pairwise(stack):
                if isinstance(key, str) and (lines := lines_of(stack[stack.index(outer) :])):
                    self._call_lines.setdefault(key, lines[0])
        scopes = []
        for key, size in sizes.items():
            if isinstance(key, str):
                scope = self._module_scope(key)
            elif isinstance(key, Function) and key in own and _is_markable(own[key], size.work):
                scope = self._function_scope(own[key])
            else:
                continue
            scope.work = size.work
            scope.rank = (*scope.rank, size.operations, size.negated_depth)
            scopes.append(scope)
        return sorted(scopes, key=lambda scope: (scope.work, scope.rank))

    def _module_scope(self, name: str) -> Scope:
        module = self.modules[name]
        method = inspect.unwrap(getattr(type(module), "update", None) or type(module).forward)
        code = getattr(method, "__code__", None)
        if (
            code is None or code.co_filename.startswith(TORCH) or float8.is_layer(module)
        ):  # The user's line tells more than one of torch.nn's.
            call = self._call_lines.get(name) or Line(Function.of(code or type(module).__call__.__code__), 1)
            place = call.function.file, call.number
            method = None
        else:
            place = code.co_filename, code.co_firstlineno
        return Scope(Culprit(name, *place, "module", name), frozenset([name]), 0, (0,), module, method)

    def _function_scope(self, function: FunctionType) -> Scope:
        code = function.__code__
        is_roots = any(getattr(type(root), code.co_name, None) is function for root in self._roots)
        # The user's own function is the easiest to mark, and a method of the whole model tells the least.
        if is_roots:
            difficulty = 3
        elif is_installed(code.co_filename):
            difficulty = 2 if code.co_name.startswith("_") else 1
        else:
            difficulty = 0
        return Scope(function_culprit(function), frozenset([Function.of(code)]), 0, (difficulty,), defined_by=function)


def function_culprit(function: FunctionType) -> Culprit:
    """Return the record of a function, with its dotted path if that path leads back to the function."""
    code = function.__code__
    path: str | None = f"{function.__module__}.{function.__qualname__}".replace("__mp_main__", "__main__")
    try:
        if inspect.unwrap(functions.resolve(str(path), [function])) is not inspect.unwrap(function):
            path = None
    except ValueError:
        path = None
    return Culprit(display_name(function), code.co_filename, code.co_firstlineno, "function", path)


def keys_of(scopes: Iterable[Scope]) -> frozenset[Key]:
    return frozenset().union(*(scope.keys for scope in scopes))


def _live_functions(ran: set[Key], roots: list[Any]) -> dict[Function, FunctionType]:
    """Find the function objects of the code that ran, by following references from ``roots``."""
    missing = {key for key in ran if isinstance(key, Function) and not key.name.endswith(("comp>", "genexpr>"))}
    found = {}
    for function in find_functions(roots, lambda function: Function.of(function.__code__) in missing):
        found[Function.of(function.__code__)] = function
        missing.remove(Function.of(function.__code__))
        if not missing:
            break
    return found


def _is_markable(function: FunctionType, work: int) -> bool:
    return not runs_later(function) and (work > 0 or function.__code__.co_filename not in TORCH_FUNCTIONS)


def _is_written_cast(stack: Stack, args: Arguments, result: Any) -> bool:
    """Return whether a call that makes a 16-bit tensor is spelled out on its line, and can change a value."""
    source = next((linecache.getline(line.function.file, line.number) for line in lines_of(stack)), "")
    if not _CAST_IN_SOURCE.search(source):
        return False
    original = args[0] if args else None
    if not (isinstance(original, torch.Tensor) and isinstance(result, torch.Tensor)) or original.is_floating_point():
        return True
    return not torch.equal(result.to(original), original)


def _is_exact(operator: Operator, args: Arguments) -> bool:
    name = operator.overloadpacket.__name__
    if name.rstrip("_") in ("mul", "div"):
        return any(isinstance(factor, (int, float)) and abs(math.frexp(factor)[0]) == 0.5 for factor in args[:2])
    return is_exact(name)


def _is_forward() -> bool:
    return current_backward_id() == -1


def _work(operator: Operator, args: Arguments, kwargs: Keywords, result: Any) -> int:
    """Return the floating-point operations of a call's matmuls and convolutions, or 0 if it has none."""
    packet = operator.overloadpacket
    if packet in flop_registry:
        return int(flop_registry[packet](*args, **kwargs, out_val=result))
    hidden = _HIDDEN_WORK.get(packet.__name__)
    return hidden(result, *args) if hidden else 0
