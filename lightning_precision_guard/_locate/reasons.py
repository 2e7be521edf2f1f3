"""Says why the rounding at some lines does harm, from the numbers of two replays.

One replay runs wholly in FP32, and in the other only those lines round. Samples of each operator's result are compared.
"""

import math
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._replay.near_ties import choices_in
from .._replay.products import product_of
from .._replay.replayer import Replayer
from .._utils.containers import tensors_in
from .._utils.dispatcher import Arguments, Keywords, Operator
from .._utils.torch_private import current_backward_id, storage_key, tree_leaves, view_base
from .._utils.user_code import is_installed, short_path
from .._utils.wording import percent
from .stacks import CallStacks, Key, Line, Stack, lines_of
from .trials import Trials

_SAMPLE = 1024
_MOST_OPERATORS = 20_000
_FORMATS = {None: ("TF32", 11), torch.float16: ("fp16", 11), torch.bfloat16: ("bf16", 8)}
_FP16 = torch.finfo(torch.float16)
_GAIN = 10  # The least growth of a relative error that is worth reporting.
_FAR_FROM_ZERO = 3  # A mean of this many standard deviations costs two bits or more.
_SOLVERS = re.compile("_?linalg|cholesky|triangular|inverse")
_STEEP_FUNCTIONS = re.compile(
    "(sin|cos|tan|remainder|fmod|frac|polar|exp|expm1|(_log|_safe)?_softmax|logsumexp|sigmoid)_?"
)
_SUMS = re.compile("add_?|sub_?|rsub|sum|mean|cumsum|var|std|(mse|l1|smooth_l1|huber)_loss|dist|_pdist_.*|.*_norm")


def operation_name(operator: str) -> str:
    """Return the name by which a user knows one of torch's operators."""
    if operator == "_to_copy":
        return "the cast"
    return product_of(operator) or re.sub(r"^_|_ex$|_forward$|_$", "", operator).replace("linalg_", "linalg.")


def _how_it_magnifies(operator: str) -> str:
    """Return the sentence for an operator that makes an error larger, with {name}, {place} and {magnifies} left in."""
    if _SOLVERS.match(operator):
        return "{name} on {place} {magnifies}, as its matrix is ill-conditioned."
    if _STEEP_FUNCTIONS.fullmatch(operator):
        return "{name} on {place} {magnifies}, as its arguments are large."
    if _SUMS.fullmatch(operator) or product_of(operator) in ("matmul", "convolution"):
        return "A cancellation on {place}, where nearly equal numbers are subtracted, {magnifies}."
    return "{name} on {place} {magnifies}."


def explain(trials: Trials, stacks: CallStacks, keys: frozenset[Key], replayer: Replayer, lines: list[Line]) -> str:
    """Return why the rounding inside ``keys`` does harm, or an empty string if the numbers show no reason.

    The text has "{operation}" in place of the operation that rounds.
    """
    call = replayer.step.call
    input_offsets = list(filter(None, map(_offset_of, tensors_in((call.args, call.kwargs)))))
    exact = _Samples(stacks, keys)
    trials.observe((), exact.keep)
    # A line that takes its type from its operands rounds only if those before it do.
    for reduced in (keys, None) if replayer.half else (keys,):
        tracer = _ErrorTracer(_Samples(stacks, keys), exact.kept, lines, input_offsets)
        trials.observe(reduced, tracer.observe)
        if tracer.has_rounded:
            break
    return tracer.reason()


class _Samples:
    """Samples of the results of one replay, from the first operator at fault on."""

    def __init__(self, stacks: CallStacks, keys: frozenset[Key]) -> None:
        self._stacks = stacks
        self._keys = keys
        self._counts = Counter[Any]()
        self.kept: dict[Any, Tensor] = {}

    def locate(self, operator: Operator) -> tuple[Any, Stack, bool] | None:
        """Return a key that names this call in both replays, its stack, and whether it is at fault.

        Return None for a call that is not sampled.
        """
        if operator.is_view or "empty" in operator.__name__:
            return None
        stack = self._stacks.current()
        is_at_fault = not self._keys.isdisjoint(stack)
        has_begun = is_at_fault or bool(self._counts)
        if not (stack and has_begun) or self._counts[None] >= _MOST_OPERATORS:
            return None
        key = operator, stack, current_backward_id() != -1
        self._counts.update((None, key))
        return (key, self._counts[key]), stack, is_at_fault

    def keep(self, operator: Operator, args: Arguments, kwargs: Keywords, result: Any) -> None:
        """Keep a sample of an operator's result."""
        if (found := self.locate(operator)) is None:
            return
        key, _, _ = found
        if (sample := _sample(_main(operator, args, result))) is not None:
            self.kept[key] = sample


class _Offset(NamedTuple):
    """How far a tensor's values lie from zero, and how much they vary."""

    mean: float
    deviation: float


@dataclass
class _Reason:
    """A possible reason. Of several, the one with the greatest weight is reported."""

    weight: float = 0.0
    text: str = ""
    may_centre: bool = False


class _ErrorTracer:
    """An observer that follows the error of the lines at fault from operator to operator."""

    def __init__(
        self, samples: _Samples, exact: dict[Any, Tensor], lines: list[Line], input_offsets: list[_Offset]
    ) -> None:
        self._samples = samples
        self._exact = exact
        self._lines = lines
        self._errors: dict[int, float] = {}
        self._best = _Reason()
        self._input_offsets = input_offsets
        self._offsets: list[_Offset] = []
        """The offsets of the operands of the first matmul at fault that has any."""
        self._whole_numbers = ""
        self._own_errors: list[float] = []
        self.has_rounded = False

    def observe(self, operator: Operator, args: Arguments, kwargs: Keywords, result: Any) -> None:
        """Compare an operator's result with its FP32 sample, and note any reason that the difference shows."""
        if (found := self._samples.locate(operator)) is None:
            return
        key, stack, is_at_fault = found
        name = operator.overloadpacket.__name__
        operands = [leaf for leaf in tree_leaves(args) if isinstance(leaf, Tensor)]
        given = max((self._errors.get(storage_key(operand), 0.0) for operand in operands), default=0.0)
        tensor = _main(operator, args, result)
        is_cast = name == "_to_copy"
        is_choice = bool(choices_in(operator, args, result))
        rounded = _sample(tensor)
        exact = _sample(args[0]) if is_cast and not is_choice else self._exact.get(key)
        if tensor is None or rounded is None or exact is None or rounded.shape != exact.shape:
            return
        place = self._place(stack)
        error = _relative_error(rounded, exact)
        # A wrong index counts as an error of 100%, so that the operator which uses it is not blamed for magnifying.
        inherited = given if is_cast or not tensor.is_floating_point() else 0.0
        self._errors[storage_key(tensor)] = max(float(error > 0) if is_choice else error, inherited)
        self.has_rounded |= error > 0
        if tensor.dtype == torch.float16:
            self._look_at_range(exact, rounded, place)
        if is_at_fault and current_backward_id() == -1:
            self._look_at_fault(name, operands, tensor, exact, error)
        if is_at_fault and (product_of(name) or tensor.element_size() == 2):
            _, bits = _FORMATS[self._format(tensor)]
            given = max(given, 2.0**-bits / 2)
        if is_choice:
            if (share := (rounded != exact).double().mean().item()) > 0.01 and given < 0.1:
                text = f"Close values come out tied or swapped, so {operation_name(name)} on {place} decides otherwise"
                self._note(_GAIN, f"{text} for {percent(share)} of them.", may_centre=True)
        elif given and tensor.is_floating_point() and _GAIN * given <= error < math.inf and error > 1e-3:
            magnifies = f"magnifies this {{operation}}'s rounding {_round(error / given)} times"
            text = _how_it_magnifies(name)
            weight = error / given
            if current_backward_id() != -1:
                # Backward only repeats what forward did to the error, so it weighs less than any reason in forward.
                weight = _GAIN - 1 / error * given
                place = f"{place}'s backward pass"
            self._note(
                weight, text.format(name=operation_name(name), place=place, magnifies=magnifies), may_centre=True
            )

    def _format(self, tensor: Tensor) -> torch.dtype | None:
        return tensor.dtype if tensor.dtype in _FORMATS else None

    def _look_at_range(self, exact: Tensor, rounded: Tensor, place: str) -> None:
        """Note an overflow or an underflow in an fp16 result."""
        what = "gradients" if current_backward_id() != -1 else "values"
        too_large = exact.abs()[exact.isfinite() & (exact.abs() > _FP16.max) & ~rounded.isfinite()]
        if len(too_large):
            text = f"The {what} on {place} overflow: they reach {too_large.max():.3g}, and fp16 ends at 65,504."
            self._note(math.inf, f"{text} bf16 has the range for them.")
        lost = exact.abs()[(exact != 0) & (rounded == 0) & (exact.abs() < _FP16.smallest_normal * _FP16.eps)]
        if len(lost) > exact.count_nonzero() / 2:
            text = f"The {what} on {place} underflow: they are about {lost.median():.1g}, which is zero in fp16."
            remedy = "bf16 has the range for them" + (", and so has fp16 with a GradScaler" if what != "values" else "")
            self._note(math.inf, f"{text} {remedy}.")

    def _look_at_fault(self, name: str, operands: list[Tensor], result: Tensor, exact: Tensor, error: float) -> None:
        """Record, for an operator at fault, its error, inputs far from zero, and whole numbers that it cannot hold."""
        format, bits = _FORMATS[self._format(result)]
        if product_of(name):
            self._own_errors.append(error)
            self._offsets = self._offsets or list(filter(None, map(_offset_of, operands)))
        rounded_values: Iterable[Tensor | None] = []
        if product_of(name) and result.dtype == torch.float32:
            rounded_values = map(_sample, operands)
        elif result.element_size() == 2:
            rounded_values = [exact]
        for values in rounded_values:
            if error and values is not None and _has_whole_numbers_beyond(values, bits):
                self._whole_numbers = self._whole_numbers or (
                    f"The line handles whole numbers up to {values.abs().max():,.0f}, and {format} holds them "
                    f"exactly only up to {2**bits:,}. Keep them in an integer type, or in float32 outside any matmul."
                )

    def _note(self, weight: float, text: str, may_centre: bool = False) -> None:
        if weight > self._best.weight:
            self._best = _Reason(weight, text, may_centre)

    def _place(self, stack: Stack) -> str:
        """Return the words that name a stack's line in the reason, such as "line 12" or "loss.py:12"."""
        files = {function.file for function, _ in self._lines}
        lines = lines_of(stack)
        if not lines:
            return "a line of torch's"
        if not any(map(is_installed, files)):
            lines = [line for line in lines if not is_installed(line.function.file)] or lines
        function, number = lines[0]
        return f"line {number}" if files == {function.file} else f"{short_path(function.file)}:{number}"

    def reason(self) -> str:
        errors = self._own_errors
        if len(errors) > _GAIN and 0 < _GAIN * errors[0] < errors[-1] < math.inf:
            growth = errors[-1] / errors[0]
            text = f"The line runs {len(errors):,} times, and its error builds up {_round(growth)}-fold on the way."
            self._note(growth, text)
        # A cancellation wins over whole numbers, as measured data, such as a scan's intensities, is often whole too.
        if self._whole_numbers and not (math.isinf(self._best.weight) or self._best.text.startswith("A cancellation")):
            return self._whole_numbers
        offset = next(filter(self._can_centre, self._offsets), None) if self._best.may_centre else None
        if offset is None:
            return self._best.text
        mean, deviation = (f"{float(f'{value:.2g}'):,g}" for value in (offset.mean, offset.deviation))
        return (
            f"{self._best.text} The inputs lie about {mean} from zero and vary by {deviation}: try centring them first."
        )

    def _can_centre(self, offset: _Offset) -> bool:
        """Return whether an operand's offset is the batch's own, or cancels out on a line that the user can edit.

        The level of probabilities, of a kernel matrix or of a library's own values is a part of the result.
        """
        if any(other.mean / 2 < offset.mean < 2 * other.mean for other in self._input_offsets):
            return True
        is_users = not any(is_installed(line.function.file) for line in self._lines)
        return is_users and self._best.text.startswith("A cancellation") and offset.mean > 1


def _main(operator: Operator, args: Arguments, result: Any) -> Tensor | None:
    """Return the result to compare: the first that the operator chose by value, or else its first tensor."""
    tensors = choices_in(operator, args, result) or [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
    return tensors[0] if tensors else None


def _sample(tensor: Any) -> Tensor | None:
    """Return evenly spaced elements of a tensor as float64 on the CPU, or None if it cannot be sampled."""
    if not isinstance(tensor, Tensor) or tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta:
        return None
    if tensor.is_complex() or tensor.is_quantized or not tensor.numel():
        return None
    return tensor.detach().reshape(-1)[:: tensor.numel() // _SAMPLE | 1].cpu().to(torch.float64, copy=True)


def _relative_error(rounded: Tensor, exact: Tensor) -> float:
    usable = exact.abs() < torch.finfo(torch.bfloat16).max / 2  # Larger values are the fill of a mask.
    distance: float = (rounded - exact)[usable].norm().item()
    size: float = exact[usable].norm().item()
    if math.isnan(distance):
        return math.inf
    return distance / size if size else 0.0


def _has_whole_numbers_beyond(values: Tensor, bits: int) -> bool:
    """Return whether the values are whole numbers, and some of them need more than ``bits`` significant bits.

    The answer is False if any value reaches 2**24, as every float32 number is whole from there on.
    """
    mantissas = torch.frexp(values).mantissa * 2**bits
    is_whole = values.abs().max() < 2**24 and ((values - values.round()).abs() < 1e-3).all()
    return bool(is_whole and ((mantissas - mantissas.round()).abs()[values.abs() > 2**bits] > 1e-3).any())


def _offset_of(operand: Tensor) -> _Offset | None:
    """Return the offset of a matrix whose mean is far larger than its spread, unless it is a weight."""
    if operand.dim() < 2 or operand.layout != torch.strided or operand.is_nested or not operand.is_floating_point():
        return None
    if isinstance(operand, nn.Parameter) or isinstance(view_base(operand), nn.Parameter):
        return None
    for dim in (-2, -1):
        if operand.size(dim) >= 4:
            deviation, mean = (part.square().mean().sqrt().item() for part in torch.std_mean(operand.float(), dim))
            if mean > _FAR_FROM_ZERO * deviation > 0:
                return _Offset(mean, deviation)
    return None


def _round(number: float) -> str:
    """Format a factor with two significant digits, or with one from 100 on."""
    digits = 1 if number >= 100 else 2
    rounded = float(f"{number:.{digits}g}")
    return f"{rounded:,.0f}"
