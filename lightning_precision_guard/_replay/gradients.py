"""The gradient of a replay, and its distance from the reference's."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from .._flags.autocast import no_autocast
from .._utils.dispatcher import no_dispatch_modes
from .._utils.patching import assign
from .._utils.torch_private import (
    graph_nodes,
    has_gradient_hooks,
    is_foreign_node_type,
    local_shard,
    next_sequence_number,
    norms,
    sequence_number,
)
from .thread_state import in_replay_only, thread

Gradient = dict[int, Tensor]
"""The gradient of each weight, by the id of the real weight."""

_WORTH_A_HOOK = 2**12
# The signs with which `_folded` adds up a tensor's parts. Like random signs, they sum to about the square root of their
# number.
_SIGNS = (1, 1, -1, 1, -1, -1, 1, 1, 1, -1, 1, -1, 1)

PATCHES: list[tuple[Any, str, Callable[..., Any]]] = [
    (torch.autograd, "_engine_run_backward", lambda *args, **kwargs: thread.values.backward.engine(*args, **kwargs)),
    # A reentrant checkpoint refuses a pass that only returns its gradients, as it would lose those of its weights.
    (torch.autograd, "_is_checkpoint_valid", lambda original: thread.values.backward.depth > 0 or original()),
]


class Backward:
    """The runner of one replay's backward passes.

    No real weight accumulates a gradient in them, so no hook of DDP's or an optimizer's runs.

    Args:
        keys: By the id of each leaf whose gradient counts, the id of the real tensor.
        reference: The gradient to measure the distance from, or None to keep this one.
        scale: Applies the run's loss scaling.
        before_write: Called with each leaf that is not in ``keys``, before its ``grad`` is set.
        keeps_sizes: Whether to note the norm of each weight's gradient, beside its distance.
        folds_from: The number of elements from which a tensor of a reference's gradient is folded. See :func:`fold`.
    """

    def __init__(
        self,
        keys: dict[int, int],
        reference: Gradient | None,
        scale: Callable[[Tensor], Tensor] | None,
        before_write: Callable[[Tensor], None],
        keeps_sizes: bool,
        folds_from: float,
    ) -> None:
        self._keys = keys
        self._reference = reference
        self.is_reference = reference is None
        self._scale = scale
        self._before_write = before_write
        self._gradient: Gradient = {}
        self._folded: Gradient = {}
        self._keeps_sizes = keeps_sizes
        self._folds_from = folds_from
        self._nodes: list[Any] = []
        self.around_builtin_pass: Callable[[], AbstractContextManager[object]] = nullcontext
        """Gives the context for a pass that has only torch's own nodes, and no hooks from before the replay."""
        self.distances: dict[int, Tensor] = {}
        self.sizes: dict[int, Tensor] = {}
        self._factor: Tensor | None = None
        self._is_last = False
        self._first_node = next_sequence_number()
        self._done_by_step: set[Any] = set()
        self.depth = 0
        self.ran = False
        self.losses: list[Tensor] = []
        """The single numbers that have been differentiated, such as by the step's own ``loss.backward()``."""

    def run(
        self,
        loss: Tensor,
        gradient: Tensor | None = None,
        retain_graph: bool | None = None,
        create_graph: bool = False,
        inputs: Any = None,
        *,
        last: bool,
    ) -> None:
        """Differentiate a loss as the framework would, with the arguments of ``Tensor.backward``.

        Unless ``last`` is true, each weight's ``grad`` is set, since the step may go on to use it.
        """
        if loss.requires_grad and not (last and loss.grad_fn in self._done_by_step):
            with no_autocast(), ExitStack() as undo:
                assign(undo, self, "_is_last", last)
                if self._scale:
                    assign(undo, self, "_factor", self._scale(torch.ones((), device=loss.device)))
                    loss = self._scale(loss)
                torch.autograd.backward(loss, gradient, retain_graph, create_graph, inputs=inputs)

    def engine(
        self, engine: Callable[..., Any], roots: Any, seeds: Any, retain: bool, *rest: Any, **options: Any
    ) -> Any:
        """Stand in for torch's autograd engine, and turn each ``backward`` into a ``grad``."""
        if not options.get("accumulate_grad"):
            return engine(roots, seeds, retain, *rest, **options)
        if not self.depth:
            self.losses += [root.detach() for root in roots if isinstance(root, Tensor) and root.numel() == 1]
        nodes = list(graph_nodes(roots))
        create_graph, inputs = rest[:2]
        leaves = list(inputs) or _leaves(nodes, roots)
        # A graph that is older than the replay has to be retained, since the real step needs it.
        retain = retain or min(map(sequence_number, nodes), default=self._first_node) < self._first_node
        if not self._is_last:
            self._done_by_step.update(nodes)
        with ExitStack() as undo:
            assign(undo, self, "depth", self.depth + 1)
            assign(undo, self, "_nodes", nodes)
            self._differentiate(engine, (roots, seeds, retain, create_graph, inputs), leaves)
        return ()

    def _differentiate(self, engine: Callable[..., Any], arguments: tuple[Any, ...], leaves: list[Any]) -> None:
        """Run one backward pass, and take what it gives the leaves. ``arguments`` end with the pass's ``inputs``."""
        if not leaves:
            return
        with ExitStack() as undo:
            kinds = set(map(type, self._nodes))
            _, _, retains, *_ = arguments
            if not (retains or any(map(is_foreign_node_type, kinds)) or any(map(has_gradient_hooks, leaves))):
                undo.enter_context(self.around_builtin_pass())
            recomputes = any("Checkpoint" in kind.__name__ for kind in kinds)
            if self._is_last and self.depth == 1 and not (self._gradient or recomputes):
                self._take_on_arrival(leaves, undo)
            found = engine(*arguments[:-1], tuple(leaves), True, accumulate_grad=False)
        for leaf, gradient in zip(leaves, found, strict=True):
            if gradient is not None and isinstance(leaf, Tensor):
                self._receive(leaf, gradient)

    def _take_on_arrival(self, leaves: list[Any], undo: ExitStack) -> None:
        """Add hooks that compare or fold each large gradient as soon as it is computed, and then free it.

        That way no whole gradient of a large model is ever held.
        """

        def take(key: int, gradient: Tensor | None) -> Tensor | None:
            if gradient is None or type(gradient) is not Tensor or gradient.layout != torch.strided:
                return None
            with no_dispatch_modes():
                part = comparable(self._unscaled(gradient))
                if self.is_reference:
                    self.sizes[key] = _norm(part)
                    self._folded[key] = _folded(part)
                else:
                    self._compare(key, part)
                return gradient.new_zeros(()).expand(gradient.shape)

        smallest = self._folds_from if self.is_reference else _WORTH_A_HOOK
        for leaf in leaves:
            if id(leaf) in self._keys and leaf.numel() >= smallest:
                hook = in_replay_only(partial(take, self._keys[id(leaf)]), lambda gradient: None)
                undo.enter_context(leaf.register_hook(hook))

    def _compare(self, key: int, own: Tensor) -> None:
        self.distances[key] = _distance(own, (self._reference or {}).get(key))
        if self._keeps_sizes:
            self.sizes[key] = torch.linalg.vector_norm(_entries(own))

    def _unscaled(self, gradient: Tensor) -> Tensor:
        return gradient if self._factor is None else gradient.float() / self._factor.to(gradient.device)

    def _receive(self, leaf: Tensor, gradient: Tensor) -> None:
        """Add a leaf's gradient to the replay's gradient, or only to the leaf's ``grad`` if the leaf does not count."""
        key = self._keys.get(id(leaf))
        if key is None:
            self._before_write(leaf)
            leaf.grad = gradient.clone() if leaf.grad is None else leaf.grad + gradient
            return
        self.ran = True
        if key in self.distances or key in self._folded:
            return
        gradient = self._unscaled(gradient)
        earlier = self._gradient.get(key)
        if earlier is not None and (self._is_last or leaf.grad is earlier):  # Otherwise the step has cleared it.
            gradient = earlier + gradient
        if not self._is_last:  # The step may go on to clip it.
            gradient = leaf.grad = gradient.to(leaf.dtype, copy=True)
        self._gradient[key] = gradient

    def _take(self) -> Gradient:
        return {key: comparable(self._gradient.pop(key)) for key in list(self._gradient)}

    def gradient(self) -> tuple[Gradient, Tensor]:
        """Return the gradient and its norm."""
        gradient = self._take()
        self.sizes.update(zip(gradient, _norms(list(gradient.values())), strict=True))
        fold(gradient, self._folds_from)
        return gradient | self._folded, _total(list(self.sizes.values()))

    def distance(self) -> Tensor:
        """Return the norm of the gradient's difference from the reference's. A missing part counts as zero."""
        for key, own in self._take().items():
            self._compare(key, own)
        missing = [part for key, part in (self._reference or {}).items() if key not in self.distances]
        return _total([*self.distances.values(), *_norms(missing)])


def fold(gradient: Gradient, smallest: float) -> None:
    """Shrink each tensor of at least ``smallest`` elements to a thirteenth of its size.

    Distances from such a tensor are estimates, good to a few percent.
    """
    for key, tensor in gradient.items():
        if tensor.numel() >= smallest and not tensor.is_sparse and not hasattr(tensor, "is_folded"):
            gradient[key] = _folded(tensor)


def _folded(tensor: Tensor) -> Tensor:
    """Split a tensor into parts, and return their signed sum.

    Unlike a sample, the sum keeps the size of an error that lies in a few entries.
    """
    part_size = math.ceil(tensor.numel() / len(_SIGNS)) | 1
    first, *parts = tensor.reshape(-1).split(part_size)
    total: Tensor = first.clone()
    for sign, part in zip(_SIGNS[1:], parts, strict=False):
        total[: len(part)].add_(part, alpha=sign)
    vars(total)["is_folded"] = True
    return total


def comparable(gradient: Tensor) -> Tensor:
    """Return a gradient as a plain local tensor of at least 32 bits, in the strided or the COO layout."""
    is_subclass = type(gradient) is not Tensor
    gradient = gradient.detach()
    if is_subclass:
        gradient = local_shard(gradient).as_subclass(Tensor)
    if gradient.layout not in (torch.strided, torch.sparse_coo):
        gradient = gradient.to_dense()
    return gradient.float() if gradient.element_size() < 4 else gradient


def _distance(own: Tensor, reference: Tensor | None) -> Tensor:
    if reference is not None and own.is_sparse and reference.is_sparse:
        own = own.to(reference.dtype) - reference
    elif reference is not None:
        own = own.to_dense()
        if hasattr(reference, "is_folded"):
            own = _folded(own)
        own = own - reference
    return _norm(_entries(own))


def _norm(tensor: Tensor) -> Tensor:
    norm: Tensor = torch.linalg.vector_norm(tensor)
    return norm


def _entries(tensor: Tensor) -> Tensor:
    return tensor.coalesce().values() if tensor.is_sparse else tensor


def _norms(tensors: list[Tensor]) -> list[Tensor]:
    return norms(list(map(_entries, tensors))) if tensors else []


def _total(parts: list[Tensor]) -> Tensor:
    """Combine the norms of several tensors into the norm of them all."""
    if not parts:
        return torch.zeros(())
    device = parts[0].device
    return _norm(torch.stack([part if part.device == device else part.to(device) for part in parts]))


def _leaves(nodes: list[Any], roots: Sequence[Any]) -> list[Tensor | GradientEdge]:
    """Return the leaves of a graph.

    torch refuses to differentiate by a leaf that was frozen after its use. Its edge stands in for it, so that the
    nodes before it still run, as a reentrant checkpoint has to.
    """
    accumulators = [node for node in nodes if hasattr(node, "variable")]
    leaves = [node.variable if node.variable.requires_grad else GradientEdge(node, 0) for node in accumulators]
    return leaves + [root for root in roots if getattr(root, "is_leaf", False)]
