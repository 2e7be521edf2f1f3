"""A replay's one view of torch's operators: for the write barrier, collectives, variants, draws and the search."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._utils import dispatcher
from .._utils.dispatcher import Arguments, Keywords, Operator, no_function_modes
from .._utils.distributed import RankGroup
from .._utils.torch_private import (
    is_wrapper_subclass,
    local_shard,
    plain_torch,
    storage_key,
    tree_leaves,
    tree_map_only,
    view_base,
)
from .current import Stop, refuse, stop, thread, unwatched
from .journal import Journal
from .snapshots import TensorState, TensorValues
from .variants import Alteration

Observer = Callable[[Operator, Arguments, Keywords, Any], None]
"""Is shown each operator that has run, with its result."""

_COLLECTIVES = ("c10d", "_c10d_functional", "c10d_functional", "_c10d_functional_autograd", "_dtensor")
_LOCAL = ("wait_tensor", "_wrap_tensor_autograd")
_PAIRWISE = ("send", "recv", "isend", "irecv")
_NEED_EQUAL_SHAPES = ("allreduce", "all_reduce", "allgather", "_allgather", "all_gather", "broadcast")
# Fused kernels, which replays run without dropout, and draws of whole numbers.
_NOT_DRAWN_IN_FLOAT32 = ("rnn", "lstm", "gru", "attention", "randint", "randperm")
_FROM_OUTSIDE = torch.ops.aten.lift_fresh.default
_OTHER_FLOATS = (torch.float16, torch.bfloat16, torch.float64)


class _Traits(NamedTuple):
    """What is worked out once about an operator."""

    kernel: Callable[..., Any]
    written: list[tuple[int, str]]
    """The places and names of the arguments that it writes to."""
    is_view: bool
    is_fresh: bool
    """Whether its results have new memory, as far as its schema tells."""
    communicates: bool
    may_draw: bool
    draws_floats: bool
    is_plain: bool
    """Whether it only computes, and its schema can be trusted."""


# By id, since hashing an operator runs Python code. Each entry's kernel keeps its operator alive.
_traits: dict[int, _Traits] = {}


def _traits_of(operator: Operator) -> _Traits:
    name, communicates = operator.__name__, operator.namespace in _COLLECTIVES
    is_seeded = torch.Tag.nondeterministic_seeded in operator.tags
    may_draw = is_seeded or operator.namespace not in ("aten", "profiler", *_COLLECTIVES)
    # The schemas of batch norms and of collectives leave out what they write.
    written = dispatcher.written_arguments(operator, ("running_mean", "running_var"), everything=communicates)
    _traits[id(operator)] = _Traits(
        dispatcher.kernel_of(operator),
        written,
        is_view=operator.is_view or torch.Tag.inplace_view in operator.tags,
        is_fresh=not (communicates or dispatcher.returns_alias(operator) or "unsafe" in name),
        communicates=communicates and not name.startswith(_LOCAL),
        may_draw=may_draw,
        draws_floats=is_seeded and not any(word in name for word in _NOT_DRAWN_IN_FLOAT32),
        is_plain=not (written or may_draw or dispatcher.is_composite(operator) or operator is _FROM_OUTSIDE),
    )
    return _traits[id(operator)]


class ReplayMode(dispatcher.Mode):
    """Sees every operator of one replay.

    Args:
        journal: Gets the elements of each older tensor before they are first written.
        ranks: Each collective is held back until all of them have announced the same one.
        sharded_weights: FSDP2's weights, which must not be written.
        draws_in_float32: One seed gives other numbers in another type, which would read as a precision error.
    """

    def __init__(
        self, journal: Journal, ranks: RankGroup, sharded_weights: Iterable[Tensor], draws_in_float32: bool
    ) -> None:
        super().__init__()
        self._journal, self._ranks, self._draws_in_float32 = journal, ranks, draws_in_float32
        self._sharded = {storage_key(local_shard(weight)) for weight in sharded_weights}
        self._born: set[int] = set()
        self._saved: set[object] = set()
        self.alteration: Alteration | None = None
        self.observer: Observer | None = None

    def is_old(self, tensor: Tensor) -> bool:
        """Whether its memory may be older than the replay."""
        return storage_key(tensor) not in self._born

    def before_write(self, tensor: Tensor, values: bool = True) -> None:
        """Save an older tensor. Only the view that is written is copied, so a row of a large bank costs a row."""
        if not self.is_old(tensor) or is_wrapper_subclass(type(tensor)):
            return
        is_dense = tensor.layout == torch.strided and not tensor.is_nested
        view = storage_key(tensor), is_dense and (tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype)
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
            return NotImplemented  # The subclass goes first, and what it does to its plain tensors comes back here.
        if (traits := _traits.get(id(func))) is None:
            if dispatcher.is_higher_order(func):
                return func(*args, **kwargs)
            traits = _traits_of(func)
        with no_function_modes():
            if traits.is_plain and not (self.alteration or self.observer):  # The usual case, which has to be quick.
                result = traits.kernel(*args, **kwargs)
                if traits.is_fresh:
                    self._born.update(map(storage_key, [result] if type(result) is Tensor else _results(result)))
                return result
            if func is _FROM_OUTSIDE:  # As `from_numpy`'s, whose storage may have the address of a freed one.
                self._born.discard(storage_key(args[0]))
            if traits.communicates:
                self._announce(func, args)
            if not thread.isolating:
                return traits.kernel(*args, **kwargs)
            written = _written(traits, args, kwargs) if traits.written else []
            for tensor in written:
                if storage_key(tensor) in self._sharded and not traits.communicates:
                    refuse("writes to sharded weights")
                self._safely(self.before_write, tensor, not traits.is_view)
            if traits.may_draw and id(torch.default_generator) not in self._journal.found:
                self._safely(self._journal.reach, torch.default_generator)
            if traits.draws_floats and self._draws_in_float32 and (dtype := _drawn_type(args, kwargs)):
                result = _draw_in_float32(traits, args, kwargs, dtype)
            elif self.alteration and not (traits.is_view or traits.communicates):
                result = self._alter(traits, args, kwargs, written)
            else:
                result = traits.kernel(*args, **kwargs)
            if traits.is_fresh:  # A composite or a user's operator may return an argument, whatever its schema says.
                self._born.update(set(map(storage_key, _results(result))) - set(map(storage_key, _results(args))))
            if self.observer:
                self.observer(func, args, kwargs, result)
            return result

    def _safely(self, work: Callable[..., object], *args: Any) -> None:
        """If saving fails, as for lack of memory, the write must not happen, whatever the user's code catches."""
        try:
            work(*args)
        except Exception as error:
            stop(error)

    def _alter(self, traits: _Traits, args: Arguments, kwargs: Keywords, written: list[Tensor]) -> Any:
        alteration = self.alteration
        assert alteration is not None
        if alteration.dtype:
            return _call_in(alteration.dtype, (torch.float32,), traits, args, kwargs)

        def operand(tensor: Tensor) -> Tensor:
            is_read = self.is_old(tensor) and all(tensor is not other for other in written)
            return alteration.operand(tensor) if is_read else tensor

        args, kwargs = tree_map_only(Tensor, operand, (args, kwargs))
        return traits.kernel(*args, **kwargs)

    def _announce(self, operator: Operator, args: Arguments) -> None:
        name = operator.__name__
        if not self._ranks.is_distributed or name.startswith(_PAIRWISE):
            refuse(f"communicates ({name}) in a way that a replay cannot safely repeat")
        tensors = _tensors(args) if name.startswith(_NEED_EQUAL_SHAPES) else []
        with unwatched():
            self._safely(self._ranks.all_gather, (name, [(tensor.numel(), str(tensor.dtype)) for tensor in tensors]))


def _without_repeats(view: Tensor) -> Tensor:
    """An expanded view can be filled, but not copied to."""
    sizes = [size if stride else min(size, 1) for size, stride in zip(view.shape, view.stride(), strict=True)]
    return view if list(view.shape) == sizes else view.as_strided(sizes, view.stride())


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _results(values: Any) -> list[Tensor]:
    return [item for item in (values if isinstance(values, (tuple, list)) else [values]) if isinstance(item, Tensor)]


def _written(traits: _Traits, args: Arguments, kwargs: Keywords) -> list[Tensor]:
    values = [args[place] if place < len(args) else kwargs.get(name) for place, name in traits.written]
    return values if all(isinstance(value, Tensor) for value in values) else _tensors(values)  # type: ignore[return-value]


def _drawn_type(args: Arguments, kwargs: Keywords) -> torch.dtype | None:
    """The type in which an operator would draw, if that is a float other than float32."""
    dtypes = (tensor.dtype for tensor in _tensors((kwargs.get("out"), args)))
    dtype = kwargs.get("dtype") or next(dtypes, torch.get_default_dtype())
    return dtype if dtype in _OTHER_FLOATS else None


def _draw_in_float32(traits: _Traits, args: Arguments, kwargs: Keywords, dtype: torch.dtype) -> Any:
    options = {**kwargs, "dtype": torch.float32} if "device" in kwargs or "dtype" in kwargs else kwargs
    result = _call_in(torch.float32, _OTHER_FLOATS, traits, args, options)
    return tree_map_only(Tensor, lambda tensor: tensor.to(dtype) if tensor.dtype == torch.float32 else tensor, result)


def _call_in(dtype: torch.dtype, others: tuple[Any, ...], traits: _Traits, args: Arguments, kwargs: Keywords) -> Any:
    """Call an operator with its operands of the ``others`` types cast to ``dtype``, and deliver what it writes."""
    operands, options = tree_map_only(Tensor, lambda t: t.to(dtype) if t.dtype in others else t, (args, kwargs))
    result = traits.kernel(*operands, **options)
    for real, cast in zip(_written(traits, args, kwargs), _written(traits, operands, options), strict=True):
        if real is not cast:
            (real if real.shape == cast.shape else real.resize_(cast.shape)).copy_(cast)
            result = real if result is cast else result
    return result
