"""A report as builtin types and back. The records' annotations are the schema."""

import math
from collections.abc import Callable
from dataclasses import MISSING, fields, is_dataclass, replace
from functools import cache
from reprlib import repr as brief
from types import UnionType
from typing import Any, Literal, get_args, get_origin, get_type_hints

from .records import STORED_IF_SET, Pin, ReportData, portable

FORMAT = "lightning-precision-guard-report"
VERSION = 2

# JSON has no such numbers. These spellings suit both Python's float() and JavaScript's Number().
_NON_FINITE = ("NaN", "Infinity", "-Infinity")
_NOUNS = {bool: "true or false", int: "a whole number", float: "a number", str: "text", list: "a list"}
_hints: Callable[[Any], dict[str, Any]] = cache(get_type_hints)


def to_plain(report: ReportData, *, finite: bool = False) -> dict[str, Any]:
    """Return the report in exact builtin types, which ``torch.load(weights_only=True)`` accepts.

    With ``finite``, NaN and the infinities become strings, as strict JSON needs.
    """
    return {"format": FORMAT, "version": VERSION, **_dump(report, ReportData, finite)}


def pins_to_plain(pins: list[Pin]) -> list[dict[str, Any]]:
    """Return pins in builtin types, as a report stores them."""
    return [_dump(pin, Pin, finite=False) for pin in pins]


def parse_report(data: object) -> ReportData:
    """Read the fields that :func:`to_plain` wrote. Raises ValueError for foreign, newer or damaged data."""
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise ValueError(f'not a precision report: it lacks "format": "{FORMAT}"')
    version = data.get("version")
    if type(version) is not int or version < 1:
        raise ValueError(f"the report is damaged: {_damaged('version', 'a whole number from 1 up', version)}")
    if version > VERSION:
        raise ValueError(
            f"the report is of version {version}, newer than the version {VERSION} that this release reads. "
            "Upgrade lightning-precision-guard."
        )
    try:
        report: ReportData = parse(data, ReportData, "")
    except ValueError as error:
        raise ValueError(f"the report is damaged: {error}") from None
    if "pins" not in data:  # In a report from before pins, the fix was to mark the culprits whole.
        report = replace(report, pins=portable(map(Pin, report.culprits)))
    if report.state is not None:
        for name in ("matmul", "conv", "rnn"):
            if name not in report.state.flags:
                raise ValueError(f"the report is damaged: state.flags.{name} is missing")
    return report


def _dump(value: Any, kind: Any, finite: bool) -> Any:
    origin = get_origin(kind)
    arguments = get_args(kind)
    if origin is UnionType:
        return None if value is None else _dump(value, arguments[0], finite)
    if origin is list:
        return [_dump(item, arguments[0], finite) for item in value]
    if origin is dict:
        return {str(key): _dump(item, arguments[1], finite) for key, item in value.items()}
    if is_dataclass(kind):
        stored = [field.name for field in fields(kind) if field.metadata != STORED_IF_SET or getattr(value, field.name)]
        return {name: _dump(getattr(value, name), _hints(kind)[name], finite) for name in stored}
    if origin is Literal:
        return str(value)
    value = kind(value)
    if finite and kind is float and not math.isfinite(value):
        return _spell_non_finite(value)
    return value


def _spell_non_finite(value: float) -> str:
    if math.isnan(value):
        return "NaN"
    return "Infinity" if value > 0 else "-Infinity"


def parse(value: Any, kind: Any, where: str) -> Any:
    """Check ``value`` against the annotation ``kind``, and return it as that type.

    Raises ValueError with the path of the field at fault, which starts with ``where``.
    """
    origin = get_origin(kind)
    arguments = get_args(kind)
    if origin is UnionType:
        return None if value is None else parse(value, arguments[0], where)
    if origin is Literal:  # Any word passes, so that a later release can add one without a new version of the format.
        return parse(value, str, where)
    if origin is list and isinstance(value, list):
        return [parse(item, arguments[0], f"{where}[{index}]") for index, item in enumerate(value)]
    if origin is dict and isinstance(value, dict):
        return {str(key): parse(item, arguments[1], f"{where}[{brief(key)}]") for key, item in value.items()}
    if is_dataclass(kind) and isinstance(value, dict):
        return _parse_record(value, kind, where)
    if type(value) is int and not -(2**63) <= value < 2**63:
        raise _damaged(where, "within 64 bits", value)
    if kind is float and (type(value) is int or (type(value) is str and value in _NON_FINITE)):
        return float(value)
    if type(value) is not kind:
        raise _damaged(where, _NOUNS.get(origin or kind, "an object"), value)
    return value


def _parse_record(data: dict[str, Any], record: Any, where: str) -> Any:
    values = {}
    for field in fields(record):
        place = f"{where}.{field.name}".lstrip(".")
        if field.name in data:
            values[field.name] = parse(data[field.name], _hints(record)[field.name], place)
        elif field.default is MISSING and field.default_factory is MISSING:
            raise ValueError(f"{place} is missing")
    return record(**values)


def _damaged(where: str, expected: str, value: object) -> ValueError:
    return ValueError(f"{where} should be {expected}, and is {brief(value)}")
