"""Puts a user's functions in the place of the modules that they stand for, while a module is traced."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from catlass_ep._base.arrays import as_array
from catlass_ep._base.errors import InputError
from catlass_ep.custom_ops._definition import Array

Mappings = Mapping[type, Callable[..., Any]]

# A mapping may quantize, and 4 bits cost a tenth. Anything far past that is another function.
_LARGEST_ERROR = 0.25


def arrays_in(nested: Any) -> list[Array]:
    import torch
    from torch.utils._pytree import tree_leaves

    return [as_array(leaf) for leaf in tree_leaves(nested) if isinstance(leaf, torch.Tensor)]


class UserMappings:
    def __init__(self, module: Any, mappings: Mappings | None) -> None:
        self._module = module
        self._chosen: dict[str, tuple[Any, Callable[..., Any]]] = {}
        self.errors: dict[str, float] = {}  # by module: how far its mapping is from it
        mappings = mappings or {}
        for kind, function in mappings.items():
            if not isinstance(kind, type) or not callable(function):
                raise InputError(
                    f"mappings has {kind!r}: {function!r}, but needs a module class and a function"
                )
            if not any(isinstance(part, kind) for part in module.modules()):
                raise InputError(f"mappings names {kind.__name__}, but the module holds none")
        for name, part in module.named_modules():
            if nearest := next((base for base in type(part).__mro__ if base in mappings), None):
                self._chosen[name] = (part, mappings[nearest])

    def covers(self, name: str) -> bool:
        return any(not own or f"{name}.".startswith(f"{own}.") for own in self._chosen)

    def check(self, arguments: tuple[Any, ...]) -> None:
        """Runs each mapping beside its module, on the inputs that the example gives it."""
        if self._chosen:
            with self._replaced(
                lambda name, part, function: partial(self._both, name, part, function, part.forward)
            ):
                self._module(*copy.deepcopy(arguments))

    def applied(self) -> contextlib.AbstractContextManager[None]:
        return self._replaced(lambda name, part, function: partial(function, part))

    def _both(
        self, name: str, part: Any, function: Callable[..., Any], forward: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        # Copied, since the module may go on to change its inputs.
        found = [array.astype(np.float64) for array in arrays_in(function(part, *args, **kwargs))]
        result = forward(*args, **kwargs)
        expected = [array.astype(np.float64) for array in arrays_in(result)]
        label = f"the mapping of {type(part).__name__} '{name}'"
        shapes = [[list(array.shape) for array in side] for side in (found, expected)]
        if shapes[0] != shapes[1]:
            raise InputError(f"{label} gives tensors of shapes {shapes[0]}, but the module gives {shapes[1]}")
        for y, e in zip(found, expected, strict=True):
            same = (y == e) | (np.isnan(y) & np.isnan(e))
            error = float(np.linalg.norm(y[~same] - e[~same]) / (np.linalg.norm(e[np.isfinite(e)]) + 1e-30))
            if not error <= _LARGEST_ERROR:
                raise InputError(
                    f"{label} is off by {error:.0%} on the example, so it computes something else"
                )
            self.errors[name] = max(error, self.errors.get(name, 0.0))
        return result

    @contextlib.contextmanager
    def _replaced(self, stand_in: Callable[..., Any]) -> Iterator[None]:
        earlier = {name: vars(part).get("forward") for name, (part, _) in self._chosen.items()}
        try:
            for name, (part, function) in self._chosen.items():
                part.forward = stand_in(name, part, function)
            yield
        finally:
            for name, (part, _) in self._chosen.items():
                vars(part).pop("forward", None)
                if earlier[name] is not None:
                    part.forward = earlier[name]
