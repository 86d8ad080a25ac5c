"""torch_npu's ops in terms of ours. Emulation runs these functions, and export traces them."""

from collections.abc import Callable
from typing import Any

from catlass_ep._base.errors import InputError
from catlass_ep.ascend._inbound import attention, grouped, matmul, rowwise
from catlass_ep.ascend._inbound.arguments import Unimplemented
from catlass_ep.ascend._table import HINTS, TABLE

_FUNCTIONS = vars(matmul) | vars(grouped) | vars(attention) | vars(rowwise)


def lowering_of(overload: Any) -> Callable[..., Any]:
    """A function with the arguments of one overload of a torch_npu op."""
    schema = overload._schema
    name = schema.name.removeprefix("npu::")
    if name not in TABLE or schema.is_mutable:
        raise InputError(f"torch_npu's {overload} is not implemented; there are {', '.join(TABLE)}")
    row = TABLE[name]
    inward = row.inward
    defaults = {argument.name: argument.default_value for argument in schema.arguments}

    def lowering(*positional: Any, **named: Any) -> Any:
        given = defaults | dict(zip(defaults, positional, strict=False)) | named
        try:
            for key, value in given.items():
                is_known = key in inward or key in HINTS
                if not is_known and value is not None and (defaults[key] is None or value != defaults[key]):
                    raise InputError(f"the argument {key} is not implemented; leave it out")
            return _FUNCTIONS[row.lowering](**{ours: given[theirs] for theirs, ours in inward.items()})
        except Unimplemented as refusal:
            argument, found, needed = refusal.args
            argument = row.outward.get(argument, argument)
            message = f"{name}: the argument {argument} is not implemented {found}; {needed}"
            raise InputError(message) from None
        except InputError as error:
            raise InputError(f"{name}: {error}") from None

    return lowering
