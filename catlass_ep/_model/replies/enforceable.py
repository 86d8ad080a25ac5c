"""Restates a JSON schema in the keywords that llguidance enforces. It names any other keyword in an error."""

import math
from collections.abc import Mapping
from typing import Any

from catlass_ep._model.replies.schemas import UNIONS, Schema

_HEX = "[0-9a-fA-F]"
_DATE = "[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])"
_TIME = r"([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](\.[0-9]+)?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
_BYTE = "(25[0-5]|2[0-4][0-9]|1?[0-9]?[0-9])"
_IPV4 = rf"{_BYTE}(\.{_BYTE}){{3}}"
_GROUP = f"{_HEX}{{1,4}}"
# Eight groups, or "::" with at most seven around it.
_IPV6 = "({})".format(
    "|".join(
        [
            f"{_GROUP}(:{_GROUP}){{7}}",
            f"::({_GROUP}(:{_GROUP}){{0,6}})?",
            *(f"({_GROUP}:){{{left}}}(:|(:{_GROUP}){{1,{7 - left}}})" for left in range(1, 7)),
        ]
    )
)
_DURATION_WITH_TIME = "([0-9]+D)?T([0-9]+H([0-9]+M)?([0-9]+S)?|[0-9]+M([0-9]+S)?|[0-9]+S)"
_LABEL = "[a-zA-Z0-9]+(-+[a-zA-Z0-9]+)*"


def _uuid(version: str, variant: str) -> str:
    return f"^{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}$"


def _base64(letter: str) -> str:
    return f"^({letter}{{4}})*({letter}{{2}}==|{letter}{{3}}=)?$"


# llguidance knows these formats, but only for strings in JSON's quotes.
STANDARD_FORMATS = {
    "date": f"^{_DATE}$",
    "time": f"^{_TIME}$",
    "date-time": f"^{_DATE}T{_TIME}$",
    "uuid": _uuid(_HEX, _HEX),
    "ipv4": f"^{_IPV4}$",
    "ipv6": f"^{_IPV6}$",
    "duration": "^P([0-9]+W|([0-9]+Y)?([0-9]+M)?[0-9]+D|([0-9]+Y)?[0-9]+M|[0-9]+Y|"
    + _DURATION_WITH_TIME
    + ")$",
    "hostname": rf"^{_LABEL}(\.{_LABEL})*$",
    "email": rf"^[a-zA-Z0-9_+-]+(\.[a-zA-Z0-9_+-]+)*@{_LABEL}(\.{_LABEL})+$",
    "uri": r"^[a-zA-Z][a-zA-Z0-9+.-]*:([a-zA-Z0-9._~:/?#@!$&()*+,;=-]|%[0-9a-fA-F]{2})+$",
}
# pydantic's and OpenAPI's. Any text has the formats without a pattern.
_OTHER_FORMATS = {
    **dict.fromkeys(["path", "file-path", "directory-path", "binary", "password"], ""),
    **{f"uuid{version}": _uuid(str(version), "[89abAB]") for version in range(1, 9)},
    **dict.fromkeys(["byte", "base64"], _base64("[a-zA-Z0-9+/]")),
    "ipvanyaddress": f"^({_IPV4}|{_IPV6})$",
    "base64url": _base64("[a-zA-Z0-9_-]"),
}
_WITH_ONE_SCHEMA = ("items", "additionalProperties")
_WITH_A_LIST = ("prefixItems", *UNIONS)
_WITH_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")


def enforceable(schema: Mapping[str, Any]) -> dict[str, Any]:
    """``uniqueItems`` is left out, since no grammar can express it. ``UniqueItemsGuard`` enforces it."""
    return dict(_restated(schema, schema))


def _restated(node: Any, root: Mapping[str, Any]) -> Any:
    if isinstance(node, list):
        return [_restated(item, root) for item in node]
    if not isinstance(node, Mapping):
        return node
    # llguidance's own options could tell it to pass over keywords.
    schema = {keyword: value for keyword, value in node.items() if keyword != "x-guidance"}
    _restate_older_keywords(schema)
    _restate_property_names(schema, root)
    _restate_unique_items(schema, root)
    _restate_format(schema)
    for keyword, value in schema.items():
        if keyword in _WITH_ONE_SCHEMA or keyword in _WITH_A_LIST:
            schema[keyword] = _restated(value, root)
        elif keyword in _WITH_NAMED_SCHEMAS and isinstance(value, Mapping):
            schema[keyword] = {name: _restated(member, root) for name, member in value.items()}
    return schema


def _restate_older_keywords(schema: dict[str, Any]) -> None:
    """zod writes a tuple as draft 7 does, and OpenAPI has its own word for null."""
    if isinstance(schema.get("items"), list):
        schema["prefixItems"] = schema["items"]
        schema["items"] = schema.pop("additionalItems", True)
    if schema.pop("nullable", False) is True and isinstance(schema.get("type"), str):
        schema["type"] = [schema["type"], "null"]


def _restate_format(schema: dict[str, Any]) -> None:
    pattern = _OTHER_FORMATS.get(str(schema.get("format")))
    if pattern is None or (pattern and "pattern" in schema):
        return
    del schema["format"]
    if pattern:
        schema["pattern"] = pattern


def _restate_unique_items(schema: dict[str, Any], root: Mapping[str, Any]) -> None:
    if not schema.pop("uniqueItems", False) or "prefixItems" in schema:
        return
    items = Schema(root, [schema.get("items")])
    lowest, highest = items.bounds
    count = len(items.choices) if items.is_finite else highest - lowest + 1 if items.is_integer else math.inf
    most = schema.get("maxItems", math.inf)
    # Once every possible item is there, the array must end.
    if isinstance(most, int | float) and 0 <= count < most:
        schema["maxItems"] = count


def _restate_property_names(schema: dict[str, Any], root: Mapping[str, Any]) -> None:
    """pydantic describes a dict's keys so."""
    names = schema.get("propertyNames")
    if not isinstance(names, Mapping) or schema.keys() & {"properties", "patternProperties"}:
        return
    values = schema.get("additionalProperties", True)
    keys = Schema(root, [names])
    rules = {
        keyword: rule for keyword, rule in names.items() if keyword not in ("type", "title", "description")
    }
    formats = STANDARD_FORMATS | _OTHER_FORMATS
    if not rules:
        del schema["propertyNames"]
        return
    if keys.is_finite:
        schema["properties"] = dict.fromkeys(map(str, keys.choices), values)
    elif rules.keys() == {"pattern"}:
        schema["patternProperties"] = {str(rules["pattern"]): values}
    elif rules.keys() == {"format"} and str(rules["format"]) in formats:
        schema["patternProperties"] = {formats[rules["format"]]: values}
    elif rules.keys() <= {"minLength", "maxLength"}:
        lengths = f"{rules.get('minLength', 0)},{rules.get('maxLength', '')}"
        schema["patternProperties"] = {f"^.{{{lengths}}}$": values}
    else:
        return
    schema["additionalProperties"] = False
    del schema["propertyNames"]
