"""The docstrings of the public names are complete, and their examples run as a user would paste them."""

import collections.abc
import contextlib
import dataclasses
import doctest
import inspect
import re
import typing

import pytest
import torch

import lightning_precision_guard
from lightning_precision_guard import cli

PUBLIC = {name: getattr(module, name) for module in (lightning_precision_guard, cli) for name in module.__all__}
CONTEXT_TYPES = (collections.abc.Iterator, collections.abc.Generator, contextlib.AbstractContextManager)


def is_ours(cls):
    return cls.__module__.partition(".")[0] == lightning_precision_guard.__name__


def members_of(cls):
    """Returns the public methods and properties that the package gives a class, by name."""
    names = {name for base in filter(is_ours, cls.__mro__) for name in vars(base) if not name.startswith("_")}
    members = {name: getattr(cls, name) for name in sorted(names)}
    return {name: member for name, member in members.items() if inspect.isroutine(member) or type(member) is property}


def is_framework_hook(cls, name):
    """Returns whether a method is one that Lightning calls and documents. Fabric's hooks have no base class."""
    return name.startswith("on_") or any(name in vars(base) for base in cls.__mro__ if not is_ours(base))


CLASSES = {name: value for name, value in PUBLIC.items() if inspect.isclass(value)}
MEMBERS = {f"{owner}.{name}": member for owner, cls in CLASSES.items() for name, member in members_of(cls).items()}
METHODS = {
    f"{owner}.{name}": member
    for owner, cls in CLASSES.items()
    for name, member in members_of(cls).items()
    if inspect.isroutine(member) and member.__doc__ and not is_framework_hook(cls, name)
}
EVERYTHING = PUBLIC | MEMBERS


def docstring(name):
    """Returns a name's own docstring. ``inspect.getdoc`` would fall back on that of a base class."""
    return inspect.cleandoc(EVERYTHING[name].__doc__ or "")


def section(name, heading):
    """Returns the indented text under a heading of a docstring, which is empty if there is no such heading."""
    found = re.search(rf"^{heading}:\n((?:^(?: .*)?\n)*)", docstring(name) + "\n", re.MULTILINE)
    return found[1].strip("\n") if found else ""


def parameters_of(value):
    """Returns the parameters that a docstring has to describe. Those of a record or of a foreign base need none."""
    if inspect.isclass(value):
        constructor_home = next(base for base in value.__mro__ if "__init__" in vars(base))
        if dataclasses.is_dataclass(value) or not is_ours(constructor_home):
            return []
        value = value.__init__
    return [name for name in inspect.signature(value).parameters if name != "self"]


def returns_something(function):
    """Returns whether a call has a result. A context manager that gives ``with`` no value has none."""
    annotation = inspect.signature(function).return_annotation
    if typing.get_origin(annotation) in CONTEXT_TYPES:
        annotation = typing.get_args(annotation)[0]
    return annotation not in (None, type(None), "None", typing.NoReturn)


@pytest.mark.parametrize("name", [name for name in EVERYTHING if ">>>" in docstring(name)])
def test_the_example_runs(name):
    # doctest's finder is no use here: it skips a class whose `__module__` is not the module that defines it.
    # The namespace starts empty, so an example has to import what it uses.
    test = doctest.DocTestParser().get_doctest(docstring(name), {"__name__": "__main__"}, name, None, 0)
    assert any(not example.options.get(doctest.SKIP) for example in test.examples), "every line is skipped"

    torch.manual_seed(0)
    output = []
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    result = runner.run(test, out=output.append)
    assert not result.failed, "".join(output)


@pytest.mark.parametrize("name", PUBLIC)
def test_there_is_an_example(name):
    assert ">>>" in section(name, "Examples?")


@pytest.mark.parametrize("name", [name for name in PUBLIC | METHODS if parameters_of(EVERYTHING[name])])
def test_args_names_each_parameter(name):
    described = re.findall(r"^ {4}\*{0,2}(\w+):", section(name, "Args"), re.MULTILINE)
    assert sorted(described) == sorted(parameters_of(EVERYTHING[name]))


@pytest.mark.parametrize(
    "name", [name for name in PUBLIC | METHODS if name not in CLASSES and returns_something(EVERYTHING[name])]
)
def test_the_result_is_described(name):
    assert section(name, "(?:Returns|Yields)")
