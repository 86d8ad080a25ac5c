"""Checks values against their type annotations with pydantic, and words the first error for the user."""

import contextlib
import dataclasses
import functools
import operator
import re
import reprlib
from collections.abc import Callable, Mapping
from typing import Annotated, Any, TypeVar

import numpy as np
import pydantic
from pydantic import BaseModel, ConfigDict, GetPydanticSchema, TypeAdapter
from pydantic_core import CoreSchema, ErrorDetails, PydanticCustomError, core_schema

from catlass_ep._base.errors import InputError

T = TypeVar("T")
# Stops at the first wrong item, or a million wrong items would make a million errors.
ListOf = Annotated[list[T], pydantic.Field(fail_fast=True)]
LONGEST_NAME = 60  # the most characters of a key that an error quotes


class FieldError(InputError):
    """``field`` is the path of the wrong value, such as ``messages[0].role``."""

    field = ""


class JsonObject(BaseModel):
    """The base of declared objects. No value is converted to another type, and a null counts as missing."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, content: Any) -> Any:
        if not isinstance(content, Mapping):
            raise PydanticCustomError("object_type", "Input should be an object")
        return {key: value for key, value in content.items() if value is not None}


def checked(annotation: Any, value: Any, name: str = "", where: str = "") -> Any:
    """Returns the validated value, or raises FieldError. ``name`` is its path, and ``where`` its file."""
    try:
        return _adapter(annotation).validate_python(value)
    except pydantic.ValidationError as error:
        raise _field_error(error.errors(include_url=False)[0], name, where) from None


def check_fields(settings: Any) -> None:
    """Checks each field of a dataclass that does not have its default. The values stay as they are."""
    for field in dataclasses.fields(settings):
        value = getattr(settings, field.name)
        if value is not field.default:
            checked(field.type, value, field.name)


def must_be(description: str) -> GetPydanticSchema:
    """For ``Annotated``: replaces whatever is wrong with the value by "must be <description>"."""
    return GetPydanticSchema(lambda annotation, handler: _described(handler(annotation), description))


def whole_number(lowest: int, highest: int | None = None) -> GetPydanticSchema:
    """For ``Annotated[int, ...]``: an integer of Python, NumPy or torch within limits, but not a bool."""
    in_range = core_schema.int_schema(ge=lowest, le=highest, strict=True)
    schema = core_schema.no_info_before_validator_function(_as_int, in_range)
    return GetPydanticSchema(lambda *_: _described(schema, f"a whole number{_limits(lowest, highest)}"))


def number(lowest: float, highest: float | None = None) -> GetPydanticSchema:
    """For ``Annotated[float, ...]``: a finite number of Python or NumPy within limits."""
    is_number = core_schema.is_instance_schema((int, float, np.number), cls_repr="number")
    in_range = core_schema.float_schema(ge=lowest, le=highest, allow_inf_nan=False, strict=False)
    schema = core_schema.chain_schema([is_number, in_range])
    return GetPydanticSchema(lambda *_: _described(schema, f"a number{_limits(lowest, highest)}"))


# Any mapping, whatever it holds.
AnyMapping = Annotated[pydantic.InstanceOf[Mapping[Any, Any]], must_be("a dict")]


@functools.cache
def _adapter(annotation: Any) -> TypeAdapter[Any]:
    # A model has its own config, and pydantic refuses a second one.
    bare_type = getattr(annotation, "__origin__", annotation)
    has_config = isinstance(bare_type, type) and issubclass(bare_type, BaseModel)
    return TypeAdapter(annotation, config=None if has_config else ConfigDict(strict=True))


def _described(schema: CoreSchema, description: str) -> CoreSchema:
    # pydantic's own custom_error_schema would also turn a Ctrl-C during the check into this error.
    def validate(value: Any, handler: Callable[[Any], Any]) -> Any:
        try:
            return handler(value)
        except pydantic.ValidationError:
            raise PydanticCustomError("described", "Input should be {need}", {"need": description}) from None

    return core_schema.no_info_wrap_validator_function(validate, schema)


def _limits(lowest: float, highest: float | None) -> str:
    return f", {lowest} or more" if highest is None else f" from {lowest} to {highest}"


def _as_int(value: Any) -> Any:
    with contextlib.suppress(TypeError):
        return value if isinstance(value, bool) else operator.index(value)
    return value


def _field_error(details: ErrorDetails, name: str, where: str) -> FieldError:
    steps = details["loc"]
    path = "".join(f"[{step}]" if isinstance(step, int) else f".{step[:LONGEST_NAME]}" for step in steps)
    field = (name + path).removeprefix(".")
    if details["type"] == "missing":
        error = FieldError(f"{where or 'the request'} has no {field}")
    elif details["type"] == "value_error":  # a validator of ours has worded it
        error = FieldError(str(details["ctx"]["error"]))
    else:
        subject = f"{field} in {where}" if where else field
        need = re.sub(r"^\w+ should", "must", details["msg"]).replace(" after validation", "")
        need = need.replace("Invalid JSON", "must be valid JSON")
        error = FieldError(f"{subject} is {reprlib.repr(details['input'])}, but {need}")
    error.field = field
    return error
