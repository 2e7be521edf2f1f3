"""How to repeat a run, as a LightningCLI config and as Python."""

import itertools
import json
import os
import posixpath
import sys
from dataclasses import asdict, dataclass, field
from typing import Any

import yaml

from ..._policy import _NAMED, Policy
from ..._report.report import Report
from ..._utils.io import is_folder

GUARD_CLASS = "lightning_precision_guard.PrecisionGuard"
EVALUATION = ("validate", "test", "predict")
_PINS_STEM = "precision_pins"


@dataclass
class Recipe:
    """The Trainer's and the guard's options in one row of the table."""

    policy: Policy
    precision: str | None
    """The Trainer's ``precision``. None where a plugin of the user's sets it."""
    strict: dict[str, list[str]] = field(default_factory=dict)
    pins: Report | None = None
    pins_file: str | None = None
    """Where the pins were saved."""
    package: str = "lightning.pytorch"
    needs_cpu_plugin: bool = False
    """Whether a plugin gave float16 on a CPU, where ``precision`` would not."""
    has_guard_key: bool = False
    """Whether the user's CLI takes the guard under ``precision_guard:``."""
    resets: dict[str, Any] = field(default_factory=dict)
    """Neutral values for those of the user's options under that key that would change the run."""
    remarks: list[str] = field(default_factory=list)

    def as_yaml(self) -> str:
        named = self.policy in _NAMED.values()
        guard = {"policy": str(self.policy) if named else asdict(self.policy), **self._guard_options()}
        trainer: dict[str, Any] = {"precision": self.precision} if self.precision else {}
        if self.needs_cpu_plugin:
            arguments = {"precision": self.precision, "device": "cpu"}
            plugin = {"class_path": f"{self.package}.plugins.MixedPrecision", "init_args": arguments}
            trainer = {"precision": None, "plugins": [plugin]}
        remarks = []
        if self.has_guard_key:
            guard |= self.resets
            config = {"trainer": trainer, "precision_guard": guard} if trainer else {"precision_guard": guard}
        else:
            config = {"trainer": {**trainer, "callbacks": [{"class_path": GUARD_CLASS, "init_args": guard}]}}
            remarks.append("Keep your other callbacks in the list, and no second guard.")
        text: str = yaml.dump(config, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=sys.maxsize)
        return self._comments(*remarks) + text

    def as_python(self) -> str:
        named = self.policy in _NAMED.values()
        guard = [_literal(str(self.policy)) if named else repr(self.policy)]
        guard += [f"{name}={_literal(value)}" for name, value in self._guard_options().items()]
        precision = f"precision={_literal(self.precision)}, " if self.precision else ""
        lines = [f"from {self.package} import Trainer"]
        if self.needs_cpu_plugin:
            lines.append(f"from {self.package}.plugins import MixedPrecision")
            precision = f'plugins=[MixedPrecision({_literal(self.precision)}, "cpu")], '
        lines.append(f"from lightning_precision_guard import {'' if named else 'Policy, '}PrecisionGuard")
        lines.append(f"trainer = Trainer({precision}callbacks=[PrecisionGuard({', '.join(guard)})])")
        return self._comments() + "".join(f"{line}\n" for line in lines)

    def _comments(self, *more: str) -> str:
        remarks = [*self.remarks, *more]
        if self.pins and not self.pins_file:
            remarks.append("First write the pins file, with comparison.save_pins().")
        return "".join(f"# {remark}\n" for remark in remarks)

    def _guard_options(self) -> dict[str, Any]:
        options: dict[str, Any] = {name: names for name, names in self.strict.items() if names}
        if self.pins:
            options["pins"] = self.pins_file or f"{_PINS_STEM}.json"
        return options

    def save_pins(self, path: str | os.PathLike[str]) -> str | None:
        if self.pins is None:
            return None
        path = os.fspath(path)
        if is_folder(path):
            path = _save_in(path, self.pins)
        elif path.lower().endswith(".json"):
            self.pins.save(path)
        else:
            raise ValueError(f"Cannot save pins as {path!r}. Give a folder that exists, or end the name in '.json'.")
        self.pins_file = path
        return path


def _save_in(folder: str, report: Report) -> str:
    """Save the pins in a folder under the first free name, and return the path. A file with the same pins is reused."""
    path = posixpath.join("" if folder == "." else folder, f"{_PINS_STEM}.json")
    numbers = itertools.count(2)
    stem = path.removesuffix(".json")
    while True:
        try:
            if Report.load(path).pins == report.pins:
                return path
        except FileNotFoundError:
            report.save(path)
            return path
        except (ValueError, IsADirectoryError):
            pass
        path = f"{stem}_{next(numbers)}.json"


def _literal(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


class _Dumper(yaml.SafeDumper):  # type: ignore[misc, unused-ignore]  # PyYAML's types are a package of their own.
    """A YAML dumper that indents lists, and keeps a list of strings on one line."""

    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, False)

    def represent_sequence(self, tag: str, sequence: Any, flow_style: bool | None = None) -> yaml.SequenceNode:
        return super().represent_sequence(tag, sequence, all(isinstance(item, str) for item in sequence))
