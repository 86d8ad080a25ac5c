"""Checks a body against its pydantic model, and names the first field that is wrong."""

import re
import reprlib
from typing import Annotated, Any, TypeVar

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)
from pydantic_core import ErrorDetails, PydanticCustomError

from catlass_ep._base.errors import InputError, refuse_unknown
from catlass_ep._serve.errors import Refusal
from catlass_ep._serve.json_text import Json

T = TypeVar("T")
# Otherwise a million wrong items would make a million errors.
ListOf = Annotated[list[T], Field(fail_fast=True)]
_LONGEST_NAME = 60


class Section(BaseModel):
    """An object within a body. No value is converted to another type, and a null counts as missing."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, content: Any) -> Any:
        if not isinstance(content, dict):
            raise PydanticCustomError("object_type", "Input should be an object")
        return {key: value for key, value in content.items() if value is not None}


Model = TypeVar("Model", bound=Section)


def validated(model: type[Model], content: Json) -> Model:
    """A field that the model does not know is refused, since it may be a mistyped one."""
    for name, value in content.items():
        try:
            refuse_unknown("the request", [] if value is None else [name[:_LONGEST_NAME]], model.model_fields)
        except InputError as error:
            raise Refusal(str(error), name[:_LONGEST_NAME]) from None
    try:
        return model.model_validate(content)
    except ValidationError as error:
        raise _refusal(error.errors(include_url=False)[0]) from None


def _refusal(error: ErrorDetails) -> Refusal:
    steps = (f"[{step}]" if isinstance(step, int) else f".{step[:_LONGEST_NAME]}" for step in error["loc"])
    param = "".join(steps).removeprefix(".")
    if error["type"] == "missing":
        return Refusal(f"the request has no {param}", param)
    if error["type"] == "value_error":
        return Refusal(str(error["ctx"]["error"]), param)
    need = re.sub(r"^\w+ should", "must", error["msg"]).replace(" after validation", "")
    return Refusal(f"{param} is {reprlib.repr(error['input'])}, but {need}", param)


def must_be(description: str) -> WrapValidator:
    """For a union, of which pydantic would say why each member does not fit."""

    def check(value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        try:
            return handler(value)
        except ValidationError:
            raise PydanticCustomError("union_type", "Input should be {what}", {"what": description}) from None

    return WrapValidator(check)
