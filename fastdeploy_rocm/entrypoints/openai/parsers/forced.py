"""The JSON schema that makes a model call a tool."""

from collections.abc import Mapping, Sequence
from typing import Any


def forced_calls_schema(functions: Sequence[Mapping[str, Any]], parallel: bool) -> dict[str, Any]:
    """A list of calls to OpenAI `functions`, for FORCED_CALLS to read."""
    if not functions:
        raise ValueError("there is no function to call")
    calls = [
        {
            "type": "object",
            # The name leads, so that the arguments can be streamed.
            "properties": {
                "name": {"const": function["name"]},
                "arguments": _arguments_schema(function, index),
            },
            "required": ["name", "arguments"],
            "additionalProperties": False,
        }
        for index, function in enumerate(functions)
    ]
    schema = {"type": "array", "items": {"anyOf": calls}, "minItems": 1}
    return schema if parallel else schema | {"maxItems": 1}


def _arguments_schema(function: Mapping[str, Any], index: int) -> dict[str, Any]:
    parameters = function.get("parameters")
    if parameters is None:
        return {"type": "object", "additionalProperties": False}
    types = parameters.get("type", "object") if isinstance(parameters, Mapping) else None
    if "object" not in (types if isinstance(types, list) else [types]):
        raise ValueError(f"the parameters of {function['name']!r} must be the schema of an object")
    # An $id makes this schema the root for its own references. Old drafts do not know $id.
    kept = {key: value for key, value in parameters.items() if key != "$schema"}
    return kept | {"type": "object", "$id": f"urn:function:{index}"}
