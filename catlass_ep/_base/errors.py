"""The error for bad input."""

import contextlib
import difflib
import re
from collections.abc import Collection, Iterator


class InputError(ValueError):
    """A model, file, option or argument is wrong. The message says which, and what is needed."""


class ContextLengthError(InputError):
    """A prompt is longer than the model's context, or than the pool of pages."""


def check_choice(what: str, value: str, valid: Collection[str]) -> str:
    if value not in valid:
        raise InputError(f"{what} is {value!r}; choose from {', '.join(valid)}")
    return value


def check_count(what: str, value: object, lowest: int = 1) -> int:
    if not hasattr(value, "__index__") or isinstance(value, bool) or value.__index__() < lowest:
        raise InputError(f"{what} is {value!r}, but must be a whole number, {lowest} or more")
    return int(value.__index__())


def refuse_unknown(function: str, given: Collection[str], valid: Collection[str]) -> None:
    """Refuses a keyword argument that is not among the ``valid`` ones, and suggests the nearest."""
    for name in given:
        if name not in valid:
            near = difflib.get_close_matches(name, valid, n=1)
            hint = f"did you mean '{near[0]}'?" if near else f"it takes {', '.join(valid)}"
            raise InputError(f"{function} has no setting '{name}'; {hint}")


_ORT_PREAMBLE = re.compile(r"^(.*Status Message: |.*?\[ONNXRuntimeError\] : \d+ : \w+ : )", re.DOTALL)


@contextlib.contextmanager
def plain_ort_errors(where: str) -> Iterator[None]:
    """Turns onnxruntime's errors, which share no base class, into InputError without their preamble."""
    try:
        yield
    except UnicodeDecodeError as error:
        # onnxruntime's message quotes a name or attribute that is not UTF-8, so Python could not decode it.
        message = bytes(error.object).decode(errors="backslashreplace")
        raise InputError(f"{where}: {_ORT_PREAMBLE.sub('', message).strip()}") from None
    except Exception as error:
        if not (type(error).__module__.startswith("onnxruntime") or type(error) is RuntimeError):
            raise
        raise InputError(f"{where}: {_ORT_PREAMBLE.sub('', str(error)).strip()}") from error
