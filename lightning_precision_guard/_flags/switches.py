"""The only code that touches torch's precision switches.

torch keeps a matmul word (highest, high, medium) and a cuDNN bool. From 2.9 it also keeps a tree of nine nodes,
which the kernels follow. The legacy getters raise when the two disagree, and tree getters give the inherited value
and not the stored one, so reading and writing both take care.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from itertools import starmap
from typing import Any, Literal, NamedTuple

import torch

from .._policy import SWITCHES, Policy

_C: Any = torch._C
HAS_TREE = hasattr(_C, "_get_fp32_precision_getter")

# These are bound at import, so that the package's own writes bypass the wrappers that a `FlagWatch` installs.
_get_word: Callable[[], str] = _C._get_float32_matmul_precision
_set_word = _C._set_float32_matmul_precision
_get_cudnn: Callable[[], bool] = _C._get_cudnn_allow_tf32
_set_cudnn = _C._set_cudnn_allow_tf32
_get: Any = getattr(_C, "_get_fp32_precision_getter", None)
_set: Any = getattr(_C, "_set_fp32_precision_setter", None)

_Node = tuple[str, str]
_GENERIC = ("generic", "all")
_CUDA_ALL = ("cuda", "all")
_CUDA_MATMUL = ("cuda", "matmul")
_CUDA_CONV = ("cuda", "conv")
_CUDA_RNN = ("cuda", "rnn")
_CPU_ALL = ("mkldnn", "all")
_CPU_MATMUL = ("mkldnn", "matmul")
_CPU_CONV = ("mkldnn", "conv")
_CPU_RNN = ("mkldnn", "rnn")
_PARENTS = (_GENERIC, _CUDA_ALL, _CPU_ALL)
_LEAVES = (_CUDA_MATMUL, _CUDA_CONV, _CUDA_RNN, _CPU_MATMUL, _CPU_CONV, _CPU_RNN)
_NODES = _PARENTS + _LEAVES if HAS_TREE else ()
_WORDS = {"fp32": "highest", "tf32": "high", "medium": "medium"}
_LEAVES_OF_WORD = {"highest": ("ieee", "ieee"), "high": ("tf32", "tf32"), "medium": ("tf32", "bf16")}
_FULL = ("ieee", "none")
_PARENT_VALUES = slice(len(_PARENTS))
_UNSET_PARENTS = ("none",) * len(_PARENTS)


overdue: dict[object, Callable[[], None]] = {}
"""Callbacks that run before the flags are read. Each ends overrides that a failed backward pass may have left open."""


class SwitchSnapshot(NamedTuple):
    """Everything that torch stores. ``tree`` is empty before torch 2.9."""

    word: str
    cudnn: bool
    tree: tuple[str, ...]


# Each step takes snapshots, and a cache finds one faster than Python builds it.
_known_snapshot = lru_cache(maxsize=256)(SwitchSnapshot)


class Flags(NamedTuple):
    """What the kernels may do: "ieee", "tf32", "bf16" or a value of a later torch."""

    matmul: str
    conv: str
    rnn: str
    cpu_matmul: str
    cpu_conv: str
    cpu_rnn: str

    @property
    def policy(self) -> Policy:
        """The nearest policy."""
        return Policy(
            matmul="medium" if self.cpu_matmul == "bf16" else _policy_word(self.matmul),
            conv=_policy_word(self.conv, self.rnn),
        )


def _policy_word(*precisions: str) -> Literal["tf32", "fp32"]:
    return "tf32" if "tf32" in precisions else "fp32"


def _end_overdue() -> None:
    for end in list(overdue.values()):
        end()


def fingerprint() -> tuple[str, ...]:
    """Return a value that changes with the flags. It is cheap enough for every step."""
    if overdue:
        _end_overdue()
    if HAS_TREE:
        return tuple(starmap(_get, _LEAVES))
    word = _get_word()
    cudnn = "tf32" if _get_cudnn() else "ieee"
    matmul = "ieee" if word == "highest" else "tf32"
    cpu_matmul = "bf16" if word == "medium" else "ieee"
    return matmul, cudnn, cudnn, cpu_matmul, "ieee", "none"


def as_flags(fingerprint: tuple[str, ...]) -> Flags:
    """Return the flags that a fingerprint stands for."""
    return Flags(*("ieee" if value in _FULL else value for value in fingerprint))


def read() -> Flags:
    """Return what the kernels may do now."""
    return as_flags(fingerprint())


def all_strict() -> bool:
    """Return whether no kernel may reduce the precision of float32 now."""
    return set(fingerprint()).issubset(_FULL)


def allows_tf32(operation: str) -> bool:
    """Return whether a CUDA kernel for "matmul", "conv" or "rnn" may use TF32 now."""
    if HAS_TREE:
        precision: str = _get("cuda", operation)
        return precision == "tf32"
    return _get_word() != "highest" if operation == "matmul" else _get_cudnn()


def turned_off() -> set[str]:
    """Return those of "matmul" and "conv" for which somebody has turned TF32 off.

    torch starts with TF32 on for cuDNN, so there any other value is a choice. For matmuls it starts with "none", and a
    choice reads "ieee". Before torch 2.9 both read "highest", so a choice about matmuls cannot be seen.
    """
    matmul, conv, rnn, *_ = fingerprint()
    found = set()
    if HAS_TREE and matmul not in ("none", "tf32"):
        found.add("matmul")
    if (conv, rnn) != ("tf32", "tf32"):
        found.add("conv")
    return found


def meaning_of_write(setter_name: str, arguments: tuple[Any, ...]) -> dict[str, bool | None]:
    """Return, for each of "matmul" and "conv" that a call of one of torch's setters writes, whether it turns it off.

    The answer is None for the value "none", which leaves the choice to another node.
    """
    written: tuple[str, ...] = ()
    if setter_name in ("_set_float32_matmul_precision", "_set_cublas_allow_tf32"):
        written = ("matmul",)
    elif setter_name == "_set_cudnn_allow_tf32":
        written = ("conv",)
    elif setter_name == "_set_fp32_precision_setter":
        backend, operation, *_ = arguments
        if backend in ("generic", "cuda"):
            written = {"all": SWITCHES, "matmul": ("matmul",)}.get(operation, ("conv",))
    if not written:
        return {}
    value = arguments[-1]
    turns_off = None if value == "none" else value in (False, "highest", "ieee")
    return dict.fromkeys(written, turns_off)


def snapshot() -> SwitchSnapshot:
    """Return all that torch stores, in a form that can be written back."""
    if overdue:
        _end_overdue()
    tree = tuple(starmap(_get, _NODES))
    if not HAS_TREE or tree[_PARENT_VALUES] == _UNSET_PARENTS:
        try:
            return _known_snapshot(_get_word(), _get_cudnn(), tree)
        except RuntimeError:
            pass
    return _snapshot_by_experiment()


def _snapshot_by_experiment() -> SwitchSnapshot:
    """Take a snapshot by changing nodes for a moment, to uncover what a parent node or a raising getter hides."""
    stored: dict[_Node, str] = {}
    written = [*_PARENTS, _CUDA_MATMUL, _CPU_MATMUL]
    try:
        for node in _PARENTS:
            stored[node] = _get(*node)
            _set(*node, "none")
        stored.update({node: _get(*node) for node in _LEAVES})
        if stored[_GENERIC] != "none" or stored[_CUDA_ALL] != "none":
            # The factory value of these two reads "tf32" and yet follows a parent. It cannot be written back.
            _set(*_CUDA_ALL, "ieee")
            stored.update({node: "none" for node in (_CUDA_CONV, _CUDA_RNN) if _get(*node) != stored[node]})
            _set(*_CUDA_ALL, "none")
        _set(*_CUDA_MATMUL, "ieee")
        _set(*_CPU_MATMUL, "ieee")
        conv = _get(*_CUDA_CONV)
        if conv != _get(*_CUDA_RNN):
            written.append(_CUDA_RNN)
            _set(*_CUDA_RNN, conv)
        cudnn = conv != "tf32"
        with suppress(RuntimeError):  # It raises exactly when the bool contradicts the leaves.
            cudnn = _get_cudnn()
        return SwitchSnapshot(_get_word(), cudnn, tuple(stored[node] for node in _NODES))
    finally:
        for node in written:
            if node in stored:
                _set(*node, stored[node])


@lru_cache(maxsize=256)
def under(start: SwitchSnapshot, matmul: str, conv: str) -> SwitchSnapshot:
    """Return what ``start`` becomes under a policy's two words, with the legacy fields and the tree in agreement."""
    word = start.word
    cudnn = start.cudnn
    tree = dict(zip(_NODES, start.tree, strict=True))
    if matmul != "inherit":
        word = _WORDS[matmul]
        tree[_CUDA_MATMUL], tree[_CPU_MATMUL] = _LEAVES_OF_WORD[word]
    if conv != "inherit":
        cudnn = conv == "tf32"
        tree[_CUDA_CONV] = tree[_CUDA_RNN] = "tf32" if cudnn else "ieee"
        tree[_CPU_CONV] = tree[_CPU_RNN] = "ieee"
        # Inductor's convolution templates read the parent and not the leaf.
        if HAS_TREE and not cudnn and _first_set(tree[_CUDA_ALL], tree[_GENERIC]) == "tf32":
            tree[_CUDA_ALL] = "ieee"
            tree[_CUDA_MATMUL] = _first_set(tree[_CUDA_MATMUL], "tf32")
    return SwitchSnapshot(word, cudnn, tuple(tree[node] for node in _NODES))


def _first_set(own: str, inherited: str) -> str:
    return inherited if own == "none" else own


def write(current: SwitchSnapshot, target: SwitchSnapshot) -> None:
    """Change the switches from ``current``, which must be their state now, to ``target``."""
    for setter, arguments in writes_between(current, target):
        setter(*arguments)


def restore(target: SwitchSnapshot) -> None:
    """Put the switches back as they were at a snapshot."""
    write(snapshot(), target)


@lru_cache(maxsize=256)
def writes_between(
    current: SwitchSnapshot, target: SwitchSnapshot
) -> list[tuple[Callable[..., None], tuple[Any, ...]]]:
    """Return the fewest setter calls that turn one state into another.

    Legacy setters go first, since they write leaves too.
    """
    writes: list[tuple[Callable[..., None], tuple[Any, ...]]] = []
    tree = dict(zip(_NODES, current.tree, strict=True))
    if current.word != target.word:
        writes.append((_set_word, (target.word,)))
        tree[_CUDA_MATMUL], tree[_CPU_MATMUL] = _LEAVES_OF_WORD[target.word]
    if current.cudnn != target.cudnn:
        writes.append((_set_cudnn, (target.cudnn,)))
        tree[_CUDA_CONV] = tree[_CUDA_RNN] = "tf32" if target.cudnn else "none"
    # A leaf at its factory value would follow its parents.
    parents_change = current.tree[_PARENT_VALUES] != target.tree[_PARENT_VALUES]
    for node, value in zip(_NODES, target.tree, strict=True):
        if tree[node] != value or (parents_change and node in (_CUDA_CONV, _CUDA_RNN)):
            writes.append((_set, (*node, value)))
    return writes


def setter_slots() -> list[tuple[object, str]]:
    """Return each ``(owner, attribute)`` through which Python code reaches a setter."""
    names = ("_set_float32_matmul_precision", "_set_cublas_allow_tf32", "_set_cudnn_allow_tf32")
    slots: list[tuple[object, str]] = [(_C, name) for name in names]
    if HAS_TREE:
        slots.append((_C, "_set_fp32_precision_setter"))
    # This property took its setter when torch was imported.
    slots.append((vars(type(torch.backends.cudnn))["allow_tf32"], "setter"))
    return slots
