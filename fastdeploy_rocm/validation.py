"""Typed input whose faults are reported in one line that names the field."""

import difflib
import json
import os
import reprlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError


def _not_a_bool(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError(f"expected a number, not {value}")
    return value


Integer = Annotated[int, BeforeValidator(_not_a_bool)]
Real = Annotated[float, BeforeValidator(_not_a_bool)]


def _path_to_text(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


NameOrPath = Annotated[str, Field(min_length=1), BeforeValidator(_path_to_text)]


def from_json(value: object) -> object:
    if isinstance(value, str):
        with suppress(json.JSONDecodeError, RecursionError):
            value = json.loads(value)
    if not isinstance(value, dict | Settings | None):
        raise ValueError('expected a JSON object, such as {"name": "value"}')
    return value


class FieldError(ValueError):
    """Bad input in one field, which a server's reply names."""

    def __init__(self, field: str, message: str) -> None:
        super().__init__(message)
        self.field = field

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.field, str(self))


class UnknownSettingError(FieldError, TypeError):
    """Bad input, and in a call also an unexpected keyword."""


def refuse_unknown(names: Iterable[str], known: Iterable[str], noun: str = "setting") -> None:
    choices = list(known)
    for name in names:
        if name not in choices:
            close = difflib.get_close_matches(name[:80], choices, n=1, cutoff=0.7)
            hint = f"; did you mean '{close[0]}'?" if close else ""
            raise UnknownSettingError(name[:80], f"unknown {noun} {name[:80]!r}{hint}")


@contextmanager
def one_line_errors(source: object = None) -> Iterator[None]:
    """Turns pydantic's report into a ValueError about its first fault, prefixed by `source`."""
    try:
        yield
    except ValidationError as report:
        fault = report.errors()[0]
        if fault["type"] == "value_error":
            cause = str(fault["ctx"]["error"])
        elif fault["type"] == "missing":
            cause = "required, but not given"
        elif fault["type"] == "json_invalid":
            cause = fault["msg"]
        else:
            cause = f"{fault['msg'].removeprefix('Input ')}; got {reprlib.repr(fault['input'])}"
        where = ".".join(map(str, fault["loc"]))
        message = ": ".join(str(part) for part in (source, where, cause) if part)
        inner = fault.get("ctx", {}).get("error")
        raise FieldError(where or getattr(inner, "field", ""), message) from None


class Settings(BaseModel):
    """What users type. A field's docstring is its help text."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)

    def __init__(self, /, **values: Any) -> None:
        refuse_unknown(values, type(self).model_fields)
        with one_line_errors():
            super().__init__(**values)

    def __setattr__(self, name: str, value: Any) -> None:
        # Checked on a copy: pydantic's validate_assignment assigns before it cross-checks fields.
        super().__setattr__(name, getattr(self.revalidated(**{name: value}), name))

    def revalidated(self, **changes: Any) -> Self:
        """A checked copy. Lists can be changed in place, which no assignment check sees."""
        return type(self)(**dict(self) | changes)
