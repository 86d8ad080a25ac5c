"""Queries on a JSON schema that look through its references and unions."""

import math
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any
from urllib.parse import unquote

UNIONS = ("anyOf", "oneOf", "allOf")
_TYPE_NAMES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}


def type_of(value: Any) -> str:
    return _TYPE_NAMES.get(type(value), "null")


def as_list(value: Any) -> list[Any]:
    return [] if value is None else value if isinstance(value, list) else [value]


def resolve(root: Any, reference: Any) -> Any:
    """Follows a local $ref such as "#/$defs/Pet". Returns None if it is not local, or leads nowhere."""
    if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
        return None
    node = root
    for step in unquote(reference).split("/")[1:]:
        if isinstance(node, list):
            node = {str(index): item for index, item in enumerate(node)}
        node = node.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(node, Mapping) else None
    return node


def _values_listed_by(schema: Mapping[str, Any]) -> list[Any] | None:
    if "const" in schema:
        return [schema["const"]]
    values: dict[str, list[Any]] = {"null": [None], "boolean": [True, False]}
    return as_list(schema["enum"]) if "enum" in schema else values.get(str(schema.get("type")))


class Schema:
    """The parts (``nodes``) of the schema ``root`` that apply to one value. Malformed parts are ignored."""

    def __init__(self, root: Any, nodes: Iterable[Any] | None = None) -> None:
        self._root = root
        self._nodes = [root] if nodes is None else list(nodes)

    @cached_property
    def _branches(self) -> list[Mapping[str, Any]]:
        """The nodes, and every schema that they reach through $ref, anyOf, oneOf or allOf."""
        found: dict[int, Mapping[str, Any]] = {}
        waiting = list(self._nodes)
        while waiting:
            node = waiting.pop()
            if isinstance(node, Mapping) and id(node) not in found:
                found[id(node)] = node
                waiting.append(resolve(self._root, node.get("$ref")))
                waiting.extend(branch for union in UNIONS for branch in as_list(node.get(union)))
        return list(found.values())

    def _values_of(self, keyword: str) -> Iterator[Any]:
        return (branch[keyword] for branch in self._branches if keyword in branch)

    @property
    def choices(self) -> list[Any]:
        """The values that the schema enumerates, by const, by enum, or by the type null or boolean."""
        return [value for leaf in self._leaves for value in _values_listed_by(leaf) or []]

    @property
    def is_enumerated(self) -> bool:
        """Whether the value must be one of the ``choices``."""
        return bool(self.choices) and all(_values_listed_by(leaf) for leaf in self._leaves)

    @property
    def types(self) -> set[str]:
        """The names of the allowed JSON types. The set is empty if the schema names no type."""
        names = {str(name) for types in self._values_of("type") for name in as_list(types)}
        names |= set(map(type_of, self.choices))
        if any(self._values_of("nullable")):
            names.add("null")
        return names | {"integer"} if "number" in names else names

    @property
    def _leaves(self) -> list[Mapping[str, Any]]:
        return [branch for branch in self._branches if not branch.keys() & {"$ref", *UNIONS}]

    @property
    def bounds(self) -> tuple[float, float]:
        """The lowest and the highest integer that the schema allows."""

        def numbers(keyword: str) -> list[float]:
            values = self._values_of(keyword)
            return [value for value in values if isinstance(value, int | float) and abs(value) < math.inf]

        lowest = [math.ceil(x) for x in numbers("minimum")]
        lowest += [math.floor(x) + 1 for x in numbers("exclusiveMinimum")]
        highest = [math.floor(x) for x in numbers("maximum")]
        highest += [math.ceil(x) - 1 for x in numbers("exclusiveMaximum")]
        return min(lowest, default=-math.inf), max(highest, default=math.inf)

    @property
    def is_integer(self) -> bool:
        return list(self._values_of("type")) == ["integer"]

    @property
    def has_unique_items(self) -> bool:
        return any(self._values_of("uniqueItems"))

    @property
    def property_names(self) -> list[str]:
        return [name for properties in self._mappings("properties") for name in properties]

    def member(self, name: str) -> "Schema":
        nodes = [properties[name] for properties in self._mappings("properties") if name in properties]
        others = list(self._values_of("additionalProperties"))
        others += [node for by_pattern in self._mappings("patternProperties") for node in by_pattern.values()]
        return Schema(self._root, nodes or others)

    def item(self, index: int) -> "Schema":
        tuples = map(as_list, self._values_of("prefixItems"))
        nodes = [items[index] for items in tuples if index < len(items)]
        return Schema(self._root, nodes or self._values_of("items"))

    def _mappings(self, keyword: str) -> list[Mapping[str, Any]]:
        return [value for value in self._values_of(keyword) if isinstance(value, Mapping)]
