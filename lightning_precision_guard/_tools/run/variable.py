"""Reads and writes the value of ``PRECISION_GUARD``."""

import re
from dataclasses import fields, replace
from typing import Any

import yaml

from ..._options import Options
from ..._utils.choices import choose
from .. import VARIABLE

_SWITCHES = {**dict.fromkeys(("1", "true", "on", "yes"), True), **dict.fromkeys(("", "0", "false", "off", "no"), False)}
_NAMES = [field.name for field in fields(Options)]
_NEXT_OPTION = re.compile(r",(?=\s*[\w-]+\s*=)")  # Any other comma belongs to a value.
_EXAMPLE = "Set it to 1, or to options such as policy=tf32-train,on_divergence=pin."


def options_in(text: str) -> Options:
    """Parse a value of the variable into options. A bad value raises a ValueError that names the variable."""
    try:
        given = {name: _value(value) for name, value in split(text).items()}
        options = Options.parse({"policy": "inherit"} | given)
    except (ValueError, OSError, yaml.YAMLError) as error:
        raise ValueError(f"The environment variable {VARIABLE}={text!r} is not valid: {error}") from None
    if options.emulate and "on_divergence" not in given:  # A preflight has to see every fault, not only the first.
        return replace(options, on_divergence="warn")
    return options


def split(text: str) -> dict[str, str]:
    """Split a value of the variable into the text of each option, by name."""
    if (word := text.strip().lower()) in _SWITCHES:
        return {"enabled": str(_SWITCHES[word])}
    given: dict[str, str] = {}
    for item in _NEXT_OPTION.split(text.strip().rstrip(",")):
        name, equals, value = item.partition("=")
        if not equals:
            raise ValueError(f"it has no name=value. {_EXAMPLE}")
        if (name := choose("option", name.replace("-", "_"), _NAMES)) in given:
            raise ValueError(f"it gives {name} twice.")
        given[name] = value.strip()
    return given


def join(given: dict[str, str]) -> str:
    return ",".join(map("=".join, given.items()))


def _value(text: str) -> Any:
    """Read a list or a mapping as YAML. Other text stays as it is, as does a list of bare globs, which is no YAML."""
    has_bare_glob = re.match(r"\[[^\"']*\*", text)
    if text.startswith(("{", "[")) and not has_bare_glob:
        return yaml.safe_load(text)
    return text
