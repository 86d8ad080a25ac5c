"""Rewrites a JSON schema in keywords that llguidance can enforce. llguidance refuses any that remain."""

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
# An IPv6 address has eight groups, or "::" with at most seven groups around it.
_IPV6_FORMS = [
    f"{_GROUP}(:{_GROUP}){{7}}",
    f"::({_GROUP}(:{_GROUP}){{0,6}})?",
    *(f"({_GROUP}:){{{left}}}(:|(:{_GROUP}){{1,{7 - left}}})" for left in range(1, 7)),
]
_IPV6 = f"({'|'.join(_IPV6_FORMS)})"
_DURATION_IN_DAYS = "[0-9]+W|([0-9]+Y)?([0-9]+M)?[0-9]+D|([0-9]+Y)?[0-9]+M|[0-9]+Y"
_DURATION_WITH_TIME = "([0-9]+D)?T([0-9]+H([0-9]+M)?([0-9]+S)?|[0-9]+M([0-9]+S)?|[0-9]+S)"
_LABEL = "[a-zA-Z0-9]+(-+[a-zA-Z0-9]+)*"


def _uuid(version: str, variant: str) -> str:
    return f"^{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}$"


def _base64(letter: str) -> str:
    return f"^({letter}{{4}})*({letter}{{2}}==|{letter}{{3}}=)?$"


# llguidance enforces these formats only in JSON strings. Other syntaxes need them as patterns.
STANDARD_FORMATS = {
    "date": f"^{_DATE}$",
    "time": f"^{_TIME}$",
    "date-time": f"^{_DATE}T{_TIME}$",
    "uuid": _uuid(_HEX, _HEX),
    "ipv4": f"^{_IPV4}$",
    "ipv6": f"^{_IPV6}$",
    "duration": f"^P({_DURATION_IN_DAYS}|{_DURATION_WITH_TIME})$",
    "hostname": rf"^{_LABEL}(\.{_LABEL})*$",
    "email": rf"^[a-zA-Z0-9_+-]+(\.[a-zA-Z0-9_+-]+)*@{_LABEL}(\.{_LABEL})+$",
    "uri": r"^[a-zA-Z][a-zA-Z0-9+.-]*:([a-zA-Z0-9._~:/?#@!$&()*+,;=-]|%[0-9a-fA-F]{2})+$",
}
# Formats of pydantic and OpenAPI that llguidance lacks. An empty pattern means that any text is valid.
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
    """Returns the rewritten schema. ``uniqueItems`` is removed, and left to ``UniqueItemsGuard``."""
    return dict(_restated(schema, schema))


def _restated(node: Any, root: Mapping[str, Any]) -> Any:
    if isinstance(node, list):
        return [_restated(item, root) for item in node]
    if not isinstance(node, Mapping):
        return node
    # Drop x-guidance, since its options could make llguidance ignore keywords silently.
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
    """Translates draft 7's tuples, which zod writes, and OpenAPI's ``nullable`` to current JSON Schema."""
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
    count = highest - lowest + 1 if items.is_integer else math.inf
    if items.is_enumerated:
        count = len(items.choices)
    most = schema.get("maxItems", math.inf)
    # An array of unique items cannot be longer than the number of possible items.
    if isinstance(most, int | float) and 0 <= count < most:
        schema["maxItems"] = count


def _restate_property_names(schema: dict[str, Any], root: Mapping[str, Any]) -> None:
    """Replaces ``propertyNames``, which pydantic writes for a dict's keys, by properties or patterns."""
    names = schema.get("propertyNames")
    if not isinstance(names, Mapping) or schema.keys() & {"properties", "patternProperties"}:
        return
    values = schema.get("additionalProperties", True)
    keys = Schema(root, [names])
    rules = {key: rule for key, rule in names.items() if key not in ("type", "title", "description")}
    formats = STANDARD_FORMATS | _OTHER_FORMATS
    if not rules:
        del schema["propertyNames"]
        return
    if keys.is_enumerated:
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
