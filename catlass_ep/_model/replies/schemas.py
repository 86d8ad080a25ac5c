"""Answers questions about a JSON schema, whichever references and unions it is built from."""

import math
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any
from urllib.parse import unquote

UNIONS = ("anyOf", "oneOf", "allOf")
_TYPE_NAMES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}


def type_of(value: Any) -> str:
    return _TYPE_NAMES.get(type(value), "null")


def listed(value: Any) -> list[Any]:
    return [] if value is None else value if isinstance(value, list) else [value]


def resolve(root: Any, reference: Any) -> Any:
    """The schema that a reference within the same document names, or None."""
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
    return listed(schema["enum"]) if "enum" in schema else values.get(str(schema.get("type")))


class Schema:
    """All that a document says about one value. A malformed part says nothing."""

    def __init__(self, root: Any, nodes: Iterable[Any] | None = None) -> None:
        self._root = root
        self._nodes = [root] if nodes is None else list(nodes)

    @cached_property
    def _branches(self) -> list[Mapping[str, Any]]:
        found: dict[int, Mapping[str, Any]] = {}
        waiting = list(self._nodes)
        while waiting:
            node = waiting.pop()
            if isinstance(node, Mapping) and id(node) not in found:
                found[id(node)] = node
                waiting.append(resolve(self._root, node.get("$ref")))
                waiting.extend(branch for union in UNIONS for branch in listed(node.get(union)))
        return list(found.values())

    def _values_of(self, keyword: str) -> Iterator[Any]:
        return (branch[keyword] for branch in self._branches if keyword in branch)

    @property
    def choices(self) -> list[Any]:
        """The values that it lists, or allows as a null or a boolean."""
        return [value for leaf in self._leaves for value in _values_listed_by(leaf) or []]

    @property
    def is_finite(self) -> bool:
        """Whether the value must be one of the ``choices``."""
        return bool(self.choices) and all(_values_listed_by(leaf) for leaf in self._leaves)

    @property
    def types(self) -> set[str]:
        """Empty if the schema names none."""
        names = {str(name) for types in self._values_of("type") for name in listed(types)}
        names |= set(map(type_of, self.choices))
        if any(self._values_of("nullable")):
            names.add("null")
        return names | {"integer"} if "number" in names else names

    @property
    def _leaves(self) -> list[Mapping[str, Any]]:
        return [branch for branch in self._branches if not branch.keys() & {"$ref", *UNIONS}]

    @property
    def bounds(self) -> tuple[float, float]:
        """The lowest and the highest integer that it allows."""

        def numbers(keyword: str) -> list[float]:
            values = self._values_of(keyword)
            return [value for value in values if isinstance(value, int | float) and abs(value) < math.inf]

        lowest = [
            *map(math.ceil, numbers("minimum")),
            *(math.floor(x) + 1 for x in numbers("exclusiveMinimum")),
        ]
        highest = [
            *map(math.floor, numbers("maximum")),
            *(math.ceil(x) - 1 for x in numbers("exclusiveMaximum")),
        ]
        return min(lowest, default=-math.inf), max(highest, default=math.inf)

    @property
    def is_integer(self) -> bool:
        return list(self._values_of("type")) == ["integer"]

    @property
    def has_unique_items(self) -> bool:
        return any(self._values_of("uniqueItems"))

    @property
    def property_names(self) -> list[str]:
        return [name for named in self._properties() for name in named]

    def member(self, name: str) -> "Schema":
        nodes = [named[name] for named in self._properties() if name in named]
        patterned = (found for found in self._values_of("patternProperties") if isinstance(found, Mapping))
        others = [
            *self._values_of("additionalProperties"),
            *(x for found in patterned for x in found.values()),
        ]
        return Schema(self._root, nodes or others)

    def item(self, index: int) -> "Schema":
        nodes = [
            node for items in self._values_of("prefixItems") for node in listed(items)[index : index + 1]
        ]
        return Schema(self._root, nodes or self._values_of("items"))

    def _properties(self) -> list[Mapping[str, Any]]:
        return [named for named in self._values_of("properties") if isinstance(named, Mapping)]
