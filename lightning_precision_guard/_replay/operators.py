"""The dispatch mode of a replay, which sees each of torch's operators.

It saves tensors before they are written, holds collectives back, upcasts the reference, makes random draws comparable,
and runs the operators that the search selects in FP32.
"""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._flags.autocast import HALF_DTYPES
from .._flags.override import FlagOverride
from .._policy import FP32
from .._strict.float8 import FLOAT8_DTYPES
from .._utils import dispatcher
from .._utils.dispatcher import Arguments, Keywords, Operator, no_function_modes
from .._utils.distributed import RankGroup
from .._utils.patching import assign
from .._utils.torch_private import (
    current_backward_id,
    is_wrapper_subclass,
    plain_torch,
    storage_key,
    tree_leaves,
    tree_map_only,
    view_base,
)
from .._utils.user_code import Function, current_place
from .device_asserts import testing_kernel_of
from .journal import Journal
from .opaque_kernels import computes_floats, is_custom
from .products import product_of
from .snapshots import TensorState, TensorValues
from .thread_state import Stop, refuse, stop, thread, unwatched
from .upcast_operators import Kernel, Written, call_in, call_matching, call_upcast, half_among, undoes_casts
from .variants import Alteration

Observer = Callable[[Operator, Arguments, Keywords, Any], None]
"""A callback that is given each operator that has run, with its arguments and its result."""
Selector = Callable[[Operator | None], bool]
"""A callback that returns whether the operator that is about to run is to run in strict FP32."""
Confiner = Callable[[Operator], torch.dtype | None]
"""A callback that returns the 16-bit type to which the next operator's float32 operands are cast, if any."""

_COLLECTIVES = ("c10d", "_c10d_functional", "c10d_functional", "_c10d_functional_autograd", "_dtensor")
_LOCAL = ("wait_tensor", "_wrap_tensor_autograd")
_PAIRWISE = ("send", "recv", "isend", "irecv")
_NEED_EQUAL_SHAPES = ("allreduce", "all_reduce", "allgather", "_allgather", "all_gather", "broadcast")
# Fused kernels are left as they are, since replays run them without dropout. So are draws of whole numbers.
_NOT_DRAWN_IN_FLOAT32 = ("rnn", "lstm", "gru", "attention", "randint", "randperm")
_FROM_OUTSIDE = torch.ops.aten.lift_fresh.default
_READS_BITS = torch.ops.aten.view.dtype
_OTHER_FLOATS = (torch.float16, torch.bfloat16, torch.float64)


@dataclass
class HalfUse:
    """What a step computes in 16 bits, as its replays show."""

    dtypes: set[torch.dtype] = field(default_factory=set)
    has_products: bool = False
    """Whether the step runs a matrix product, such as a matmul or a convolution, in 16 bits."""
    has_literals: bool = False
    """Whether the step makes a 16-bit tensor from Python's numbers."""
    autocasts: dict[Function | None, int] = field(default_factory=dict)
    """The line on which each of these functions opens an autocast. None stands for one around the whole step."""


class _Traits(NamedTuple):
    """The facts about an operator that are worked out once and cached."""

    kernel: Callable[..., Any]
    written: Written
    writes: bool
    is_view: bool
    is_fresh: bool
    """Whether its results have new memory, as far as its schema tells."""
    communicates: bool
    may_draw: bool
    draws_floats: bool
    is_plain: bool
    """Whether it only computes, and its schema can be trusted."""
    computes: bool
    """Whether it is torch's own, and does more than make a view or communicate."""
    is_pointwise: bool
    is_product: bool
    is_custom: bool


# The key is the operator's id, since hashing an operator runs Python code. Each entry's kernel keeps its operator
# alive.
_traits: dict[int, _Traits] = {}


def _traits_of(operator: Operator) -> _Traits:
    name = operator.__name__
    communicates = operator.namespace in _COLLECTIVES
    is_seeded = torch.Tag.nondeterministic_seeded in operator.tags
    may_draw = is_seeded or operator.namespace not in ("aten", "profiler", *_COLLECTIVES)
    # The schemas of batch norms and of collectives leave out what they write.
    written = dispatcher.written_arguments(operator, ("running_mean", "running_var"), everything=communicates)
    is_view = operator.is_view or torch.Tag.inplace_view in operator.tags
    _traits[id(operator)] = _Traits(
        testing_kernel_of(operator),
        partial(_written, written),
        writes=bool(written),
        is_view=is_view,
        is_fresh=not (communicates or dispatcher.returns_alias(operator) or "unsafe" in name),
        communicates=communicates and not name.startswith(_LOCAL),
        may_draw=may_draw,
        draws_floats=is_seeded and not any(word in name for word in _NOT_DRAWN_IN_FLOAT32),
        is_plain=not (written or may_draw or dispatcher.is_composite(operator) or operator is _FROM_OUTSIDE),
        computes=operator.namespace == "aten" and (not is_view or name.startswith("to.")),
        is_pointwise=torch.Tag.pointwise in operator.tags,
        is_product=product_of(operator.overloadpacket.__name__) is not None,
        is_custom=is_custom(operator),
    )
    return _traits[id(operator)]


class ReplayMode(dispatcher.Mode):
    """The dispatch mode that sees every operator of one replay.

    Args:
        journal: Gets the elements of each older tensor before they are first written.
        ranks: The ranks that replay together. A collective waits until all of them have announced the same one.
        compares_types: Whether the replays differ in their types. All then draw in float32, since one seed gives other
            numbers in another type, which would read as a precision error.
    """

    def __init__(self, journal: Journal, ranks: RankGroup, compares_types: bool) -> None:
        super().__init__()
        self._journal = journal
        self._ranks = ranks
        self._compares_types = compares_types
        self._born: set[int] = set()
        self._saved: set[object] = set()
        self.alteration: Alteration | None = None
        self.observer: Observer | None = None
        self.selector: Selector | None = None
        self.confiner: Confiner | None = None
        self.half_use = HalfUse()
        self.opaque: set[str] = set()
        """A description of each thing that may have rounded, and that a reference cannot make strict."""
        self._custom_operator: Operator | None = None
        self.products = 0
        """The number of matmuls, convolutions and the like so far, outside backward passes."""
        self._has_met_subclass = False

    @property
    def is_needless_in_backward(self) -> bool:
        """Whether the mode has nothing to do in torch's own backward nodes, whose types follow the forward pass."""
        return not (self.alteration or self.observer or self.selector or self._has_met_subclass)

    def is_old(self, tensor: Tensor) -> bool:
        """Return whether a tensor's memory may be older than the replay."""
        return storage_key(tensor) not in self._born

    def before_write(self, tensor: Tensor, values: bool = True) -> None:
        """Save a tensor that is older than the replay, and with ``values`` its elements too.

        Only the view that is written is copied, so writing one row of a large memory bank costs one row.
        """
        if not self.is_old(tensor) or is_wrapper_subclass(type(tensor)):
            return
        is_dense = tensor.layout == torch.strided and not tensor.is_nested
        geometry = (tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype) if is_dense else None
        view = storage_key(tensor), geometry
        with plain_torch():
            for owner in (view_base(tensor), tensor):
                if owner is not None and id(owner) not in self._saved:
                    self._saved.add(id(owner))
                    self._journal.save(TensorState(owner))
            if values and view not in self._saved:
                self._journal.save(TensorValues(_without_repeats(tensor.data) if is_dense else tensor))
                self._saved.add(view)

    def __torch_dispatch__(self, func: Operator, types: Any, args: Arguments = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if thread.stopped_by:
            raise Stop
        if types and any(is_wrapper_subclass(cls) and not dispatcher.is_symbolic(cls) for cls in types):
            self._has_met_subclass = True
            return NotImplemented  # The subclass goes first, and what it does to its plain tensors comes back here.
        if (traits := _traits.get(id(func))) is None:
            if dispatcher.is_higher_order(func):
                return func(*args, **kwargs)
            traits = _traits_of(func)
        if traits.is_product and current_backward_id() == -1:
            self.products += 1
        if self._custom_operator and func is _READS_BITS:
            self.note_raw_access()
        with no_function_modes():
            may_be_selected = self.selector and traits.computes and (self._compares_types or not traits.is_pointwise)
            if traits.is_plain and not (self.alteration or self.observer or may_be_selected):
                # The usual case has to be quick. A plain operator can run again if it turns out to involve 16 bits.
                try:
                    result = traits.kernel(*args, **kwargs)
                except RuntimeError:
                    if not (undoes_casts() and half_among(args)):
                        raise
                else:
                    results = [result] if type(result) is Tensor else _results(result)
                    dtype = results[0].dtype if traits.computes and results else None
                    is_half = dtype in HALF_DTYPES
                    if dtype in FLOAT8_DTYPES:
                        self._note_float8()
                    if not (is_half and undoes_casts()):
                        if traits.is_fresh:
                            self._born.update(map(storage_key, results))
                        if is_half and thread.isolating:
                            self._note_half(traits, results[0].dtype)
                        return result
            # Such a tensor, as from `from_numpy`, may have its storage at the address of one that was freed.
            if func is _FROM_OUTSIDE:
                self._born.discard(storage_key(args[0]))
                if args[0].dtype in HALF_DTYPES and args[0].untyped_storage().resizable():
                    self.half_use.has_literals = True
                    self._note_half(traits, args[0].dtype)
            if traits.communicates:
                self._announce(func, args)
            if not thread.isolating:
                return traits.kernel(*args, **kwargs)
            for tensor in traits.written(args, kwargs) if traits.writes else ():
                self._safely(self.before_write, tensor, not traits.is_view)
            if traits.may_draw and id(torch.default_generator) not in self._journal.found:
                self._safely(self._journal.reach, torch.default_generator)
            result = self._call(func, traits, args, kwargs)
            if traits.is_fresh:  # A composite or a user's operator may return an argument, whatever its schema says.
                self._born.update(set(map(storage_key, _results(result))) - set(map(storage_key, _results(args))))
            if not traits.is_view and (half := half_among([result])):
                self._note_half(traits, half)
            if self.observer:
                self.observer(func, args, kwargs, result)
            return result

    def note_raw_access(self) -> None:
        """Note that the running code handles a tensor's memory itself. In a custom operator, that may round."""
        if self._custom_operator:
            self.opaque.add(f"the custom operator {dispatcher.name_of(self._custom_operator)} may round")

    def _note_float8(self) -> None:
        if thread.undoes_casts:
            self.opaque.add(f"{current_place() or 'the step'} computes in float8")

    def _call_custom(self, operator: Operator, /, *args: Any, **kwargs: Any) -> Any:
        """Run an operator that is not torch's own. The operations inside one that is written in Python are seen."""
        with ExitStack() as undo:
            assign(undo, self, "_custom_operator", operator)
            undo.enter_context(dispatcher.callers_keys(operator.name()))
            if dispatcher.is_written_in_python(operator) or dispatcher.is_composite(operator):
                with dispatcher.resumed(self), dispatcher.with_function_modes():  # A pin inside needs its mode.
                    return dispatcher.call_kernel(operator, args, kwargs)
            result = operator(*args, **kwargs)
            if computes_floats(args, result):
                self.note_raw_access()
            return result

    def _note_half(self, traits: _Traits, dtype: torch.dtype) -> None:
        self.half_use.dtypes |= {dtype}
        self.half_use.has_products |= traits.is_product

    def _call(self, operator: Operator, traits: _Traits, args: Arguments, kwargs: Keywords) -> Any:
        """Run an operator in the precision that the variant and the search's selector ask for."""
        kernel: Kernel = traits.kernel
        if traits.is_custom:
            return self._call_custom(operator, *args, **kwargs)
        if traits.draws_floats and self._compares_types:
            kernel = partial(_draw_in_float32, traits)
        elif self.alteration and not (traits.is_view or traits.communicates):
            kernel = partial(self._alter, traits)
        if not (traits.computes and (self.selector or undoes_casts())):
            return kernel(*args, **kwargs)
        if self.confiner and (half := self.confiner(operator)):
            return call_in(half, (torch.float32,), kernel, traits.written, args, kwargs)
        has_half = half_among(args) or (kwargs and half_among(kwargs.values()))
        if traits.is_pointwise and not has_half:
            return kernel(*args, **kwargs)
        if self.selector and not self.selector(operator):
            return call_matching(kernel, traits.written, args, kwargs) if has_half else kernel(*args, **kwargs)
        override = FlagOverride(FP32) if self.selector and not traits.is_pointwise else None
        try:
            if has_half:
                return call_upcast(operator.__name__, kernel, traits.written, args, kwargs)
            return kernel(*args, **kwargs)
        finally:
            if override:
                override.release(untouched=True)

    def _safely(self, work: Callable[..., object], *args: Any) -> None:
        """Call ``work``, and end the replay if it raises.

        If saving fails, as for lack of memory, the write must not happen, whatever the user's code catches.
        """
        try:
            work(*args)
        except Exception as error:
            stop(error)

    def _alter(self, traits: _Traits, /, *args: Any, **kwargs: Any) -> Any:
        """Run an operator with its operands cast or perturbed, as the variant's alteration says."""
        alteration = self.alteration
        written = traits.written(args, kwargs)
        assert alteration is not None
        if alteration.dtype:
            return call_in(alteration.dtype, (torch.float32,), traits.kernel, traits.written, args, kwargs)

        def operand(tensor: Tensor) -> Tensor:
            is_read = self.is_old(tensor) and all(tensor is not other for other in written)
            return alteration.operand(tensor) if is_read else tensor

        args, kwargs = tree_map_only(Tensor, operand, (args, kwargs))
        return traits.kernel(*args, **kwargs)

    def _announce(self, operator: Operator, args: Arguments) -> None:
        """Wait until all ranks have announced the same collective. End the replay if it cannot be repeated safely."""
        name = operator.__name__
        if not thread.isolating and self._ranks.is_only_rank:  # FSDP1 reduces its gradients even then.
            return
        if not self._ranks.is_distributed or name.startswith(_PAIRWISE):
            refuse(f"communicates ({name}) in a way that a replay cannot safely repeat")
        tensors = _tensors(args) if name.startswith(_NEED_EQUAL_SHAPES) else []
        with unwatched():
            self._safely(self._ranks.all_gather, (name, [(tensor.numel(), str(tensor.dtype)) for tensor in tensors]))


def _without_repeats(view: Tensor) -> Tensor:
    """Return a view with each expanded dimension cut to one element, since an expanded view cannot be copied to."""
    sizes = [size if stride else min(size, 1) for size, stride in zip(view.shape, view.stride(), strict=True)]
    return view if list(view.shape) == sizes else view.as_strided(sizes, view.stride())


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _results(values: Any) -> list[Tensor]:
    return [item for item in (values if isinstance(values, (tuple, list)) else [values]) if isinstance(item, Tensor)]


def _written(places: list[tuple[int, str]], args: Arguments, kwargs: Keywords) -> list[Tensor]:
    values = [args[place] if place < len(args) else kwargs.get(name) for place, name in places]
    tensors = [value for value in values if isinstance(value, Tensor)]
    return tensors if len(tensors) == len(values) else _tensors(values)  # The second is slow, and finds lists too.


def _drawn_type(args: Arguments, kwargs: Keywords) -> torch.dtype | None:
    """Return the type in which an operator would draw, if that is a floating-point type other than float32."""
    dtypes = (tensor.dtype for tensor in _tensors((kwargs.get("out"), args)))
    dtype = kwargs.get("dtype") or next(dtypes, torch.get_default_dtype())
    return dtype if dtype in _OTHER_FLOATS else None


def _draw_in_float32(traits: _Traits, /, *args: Any, **kwargs: Any) -> Any:
    """Run a random operator in float32, and cast its result to the type that it would have drawn in."""
    if (dtype := _drawn_type(args, kwargs)) is None:
        return traits.kernel(*args, **kwargs)
    options = {**kwargs, "dtype": torch.float32} if "device" in kwargs or "dtype" in kwargs else kwargs
    result = call_in(torch.float32, _OTHER_FLOATS, traits.kernel, traits.written, args, options)
    return tree_map_only(Tensor, lambda tensor: tensor.to(dtype) if tensor.dtype == torch.float32 else tensor, result)
