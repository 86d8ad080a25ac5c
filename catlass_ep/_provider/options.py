"""The provider's options, as Python gives them to the plugin library."""

import json
import re
from collections.abc import Mapping

from catlass_ep import _native
from catlass_ep._base.errors import InputError
from catlass_ep._provider.library import option_values

Options = Mapping[str, str | int]

# A rule of cpu_ep turns a node into the nodes of its body. Their names are its own, then this, then a number.
INLINED_MARK = "/body/"


def option_texts(options: Options | None) -> dict[str, str]:
    texts = option_values(options)
    for key, text in texts.items():
        # Native code would end the text at a zero, and cannot take a lone surrogate.
        if not isinstance(key, str) or re.search("[\0\ud800-\udfff]", key + text):
            raise InputError(f"option {key!r} is {text!r}, but both must be valid text")
    return texts


def checked_options(options: Options | None) -> dict[str, str]:
    texts = option_texts(options)
    try:
        _native.check_options(texts)
    except ValueError as error:
        raise InputError(str(error)) from None
    return texts


def library_kernels(options: Mapping[str, str]) -> list[tuple[str, str]]:
    """The op type and the name of each kernel in the library that checked options name."""
    return [(op_type, name) for op_type, name in json.loads(_native.check_options(dict(options)))["library"]]


def tuned_signatures(options: Mapping[str, str]) -> set[str]:
    """Of the nodes for which the tuning file, if checked options name one, chooses a kernel."""
    return set(json.loads(_native.check_options(dict(options)))["tuned"])


def tuned_nodes(options: Mapping[str, str]) -> set[str]:
    """Those to which the tuning file, if checked options name one, gives a precision."""
    return set(json.loads(_native.check_options(dict(options)))["tuned_nodes"])
