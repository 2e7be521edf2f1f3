"""Finds a model's submodules by the names and globs that the user gives."""

from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from fnmatch import fnmatchcase

from torch import nn

from .._utils.choices import quoted

_WRAPPER_PARTS = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")


def plain_name(name: str) -> str:
    """Return a submodule's name without the parts that compile, FSDP and checkpoint wrappers add."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPER_PARTS)


def named_modules(root: nn.Module) -> dict[str, nn.Module]:
    """Return the submodules under the names that the user gave them, without the parts that wrappers add."""
    modules: dict[str, nn.Module] = {}
    for name, module in root.named_modules(remove_duplicate=False):
        modules.setdefault(plain_name(name), module)
    modules.pop("", None)
    return modules


def matching(pattern: str, modules: Mapping[str, nn.Module]) -> list[str]:
    """Return the names of the submodules to mark for a name or a glob."""
    glob = plain_name(pattern)
    names = [pattern] if pattern in modules else [name for name in modules if fnmatchcase(name, glob)]
    return list(dict.fromkeys(_caller_of(name, modules) for name in names))


def _caller_of(name: str, modules: Mapping[str, nn.Module]) -> str:
    """Return the name of the module that computes with this one's weights, which is usually the module itself.

    ``MultiheadAttention`` uses the weights of its ``out_proj`` and never calls it.
    """
    parent = name.rpartition(".")[0]
    is_in_attention = isinstance(modules.get(parent), nn.MultiheadAttention)
    return parent if is_in_attention and name.endswith(".out_proj") else name


def check_patterns(patterns: Iterable[str], modules: Mapping[str, nn.Module]) -> None:
    """Raise ``ValueError``, with the nearest names, for the first pattern that matches no submodule."""
    for pattern in patterns:
        if not matching(pattern, modules):
            nearest = get_close_matches(pattern, modules, n=3, cutoff=0)
            hint = f"The nearest names are {quoted(nearest)}." if nearest else "The model has no submodules."
            raise ValueError(f"strict_modules: {pattern!r} matches no submodule. {hint}")
