"""Arguments whose strings come without quotes, so that only the schema tells 1 from "1"."""

import json
from typing import Any

from .json_text import parse_value

_KINDS = {
    type(None): "null",
    bool: "boolean",
    int: "number",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def argument_kinds(parameters: object, name: str) -> set[str]:
    """The JSON types that a function's schema gives an argument; none if it does not say."""
    kinds: set[str] = set()
    pending, seen = [_at(parameters, ["properties", name])], set()
    while pending:
        schema = pending.pop()
        if not isinstance(schema, dict) or id(schema) in seen:
            continue
        seen.add(id(schema))
        types = [schema.get("type"), *_listed(schema, "type")]
        kinds |= {each.replace("integer", "number") for each in types if isinstance(each, str)}
        values = _listed(schema, "enum") + ([schema["const"]] if "const" in schema else [])
        kinds |= {_KINDS[type(value)] for value in values}
        pending += [each for key in ("anyOf", "oneOf", "allOf") for each in _listed(schema, key)]
        if isinstance(reference := schema.get("$ref"), str):
            pending.append(_at(parameters, reference.split("/")[1:]))
    return kinds


def as_json(text: str, kinds: set[str]) -> str:
    """The text itself if it is JSON, unless the schema would rather have a string."""
    try:
        kind = _KINDS[type(parse_value(text))]
    except ValueError:
        return quoted(text)
    is_string = kind == "string" or ("string" in kinds and kind not in kinds)
    return quoted(text) if is_string else text.strip()


def _at(value: Any, path: list[str]) -> Any:
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _listed(schema: dict[str, Any], key: str) -> list[Any]:
    return found if isinstance(found := schema.get(key), list) else []
