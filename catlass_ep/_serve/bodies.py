"""Checks the bodies of requests, for every API."""

from collections.abc import Mapping
from typing import Annotated, Any, Self, cast

from pydantic import BeforeValidator, Field, PlainValidator, ValidationError, ValidationInfo
from pydantic_core import PydanticCustomError

from catlass_ep._base.errors import InputError, refuse_unknown
from catlass_ep._base.validation import LONGEST_NAME, FieldError, JsonObject, checked
from catlass_ep._serve.errors import Refusal
from catlass_ep._serve.json_text import Json

LONGEST_SALT = 1024
NO_FILES = "files and audio are not implemented"


class RequestBody(JsonObject):
    """The fields that every path accepts."""

    model: str = ""
    # Requests with different salts share no cached prompts. Paths without a cache ignore this.
    cache_salt: Annotated[str, Field(max_length=LONGEST_SALT)] = ""

    @classmethod
    def read(cls, content: Json) -> Self:
        """Checks a request's body. An unknown field is refused, since it may be a mistyped one."""
        for name in (name[:LONGEST_NAME] for name, value in content.items() if value is not None):
            try:
                refuse_unknown("the request", [name], cls.model_fields)
            except InputError as error:
                raise Refusal(str(error), name) from None
        try:
            return cast(Self, checked(cls, content))
        except FieldError as error:
            raise Refusal(str(error), error.field) from None

    def only_one_of(self, *names: str) -> None:
        given = [name for name in names if getattr(self, name) is not None]
        if len(given) > 1:
            raise Refusal(f"the request has both {given[0]} and {given[1]}, but may have only one", given[1])


def not_implemented(advice: str) -> Any:
    """For a field that we do not implement: refuses any value but an empty one, rather than ignore it."""

    def check(value: Any, info: ValidationInfo) -> Any:
        if value not in ("", []):
            raise ValueError(f"{info.field_name} is not implemented; {advice}")
        return None

    return BeforeValidator(check)


def by_type(classes: Mapping[str, type[JsonObject]], reason: str, default: str = "") -> PlainValidator:
    """For ``Annotated``: checks an object with the class that its field ``type`` names.

    The error for any other type gives the ``reason``. pydantic's tagged unions cannot do that, and they put
    the tag into the path of a wrong field.
    """

    def check(content: Any) -> JsonObject:
        if not isinstance(content, Mapping):
            raise PydanticCustomError("object_type", "Input should be an object")
        name = content.get("type") or default
        if isinstance(name, str) and name in classes:
            return classes[name].model_validate(content)
        problem = PydanticCustomError("other_type", f"Input should be {' or '.join(classes)}; {reason}")
        raise ValidationError.from_exception_data("", [{"type": problem, "loc": ("type",), "input": name}])

    return PlainValidator(check)


def text_as_list(**fields: str) -> BeforeValidator:
    """For a list that may be given as one text: that becomes an object with these fields and ``text``."""
    return BeforeValidator(lambda value: [fields | {"text": value}] if isinstance(value, str) else value)
