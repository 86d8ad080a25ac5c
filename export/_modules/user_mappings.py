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

# What two ways to compute one function may differ by, without any quantization.
_TOLERANCE, _BFLOAT16_TOLERANCE = 0.01, 0.03
_DRAWS = 8  # of the noise that stands for a mapping's own quantization


def arrays_in(nested: Any) -> list[Array]:
    import torch
    from torch.utils._pytree import tree_leaves

    return [as_array(leaf) for leaf in tree_leaves(nested) if isinstance(leaf, torch.Tensor)]


def _cloned(nested: Any) -> Any:
    import torch
    from torch.utils._pytree import tree_map_only

    return tree_map_only(torch.Tensor, torch.clone, nested)


def _distance(found: Array, expected: Array) -> float:
    y = found.astype(np.float64)
    e = expected.astype(np.float64)
    same = (y == e) | (np.isnan(y) & np.isnan(e))
    return float(np.linalg.norm(y[~same] - e[~same]) / (np.linalg.norm(e[np.isfinite(e)]) + 1e-30))


def _require_same_function(label: str, found: Array, expected: Array, noise: float) -> None:
    """``noise`` is the relative error that the mapping's quantization is expected to cause."""
    tolerance = _BFLOAT16_TOLERANCE if expected.dtype.name == "bfloat16" else _TOLERANCE
    # A rounding error is random, and varies the more the fewer columns it is measured on.
    chance = 3 / np.sqrt(max((*expected.shape[-1:], 1)))
    error = _distance(found, expected)
    explained = f", and its quantization explains about {noise:.1%}" if noise else ""
    if not error <= tolerance + noise * (1.25 + chance):
        raise InputError(
            f"{label} is off by {error:.1%} on the example{explained}, so it computes something else"
        )
    # Noise hardly changes the size of a result, so it cannot hide a wrong factor.
    y, e = (x[np.isfinite(expected)].astype(np.float64) for x in (found, expected))
    if e.any() and abs((factor := y @ e / (e @ e)) - 1) > tolerance + noise * (0.25 + chance):
        raise InputError(
            f"{label} gives {factor:.2f} times the module's result, so it computes something else"
        )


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
        from catlass_ep.export._modules.rounding_noise import WithoutActivationRounding

        def mapped(mode: contextlib.AbstractContextManager[Any]) -> list[Array]:
            # A mapping may change its inputs, and the module may go on to change the mapping's results.
            inputs, named = _cloned((args, kwargs))
            with mode:
                return [array.copy() for array in arrays_in(function(part, *inputs, **named))]

        found = mapped(contextlib.nullcontext())
        plain = mapped(WithoutActivationRounding(adds_noise=False))
        with_noise = WithoutActivationRounding(adds_noise=True)
        draws = [mapped(with_noise)]
        if with_noise.has_moved_codes:
            draws += [mapped(with_noise) for _ in range(_DRAWS - 1)]
        result = forward(*args, **kwargs)
        expected = arrays_in(result)
        label = f"the mapping of {type(part).__name__} '{name}'"
        shapes = [[list(array.shape) for array in side] for side in (found, expected)]
        if shapes[0] != shapes[1]:
            raise InputError(f"{label} gives tensors of shapes {shapes[0]}, but the module gives {shapes[1]}")
        for y, y_plain, e, *noisy in zip(found, plain, expected, *draws, strict=True):
            noise = np.sqrt(np.mean([_distance(draw, y_plain) ** 2 for draw in noisy]))
            _require_same_function(label, y_plain, e, noise)
            self.errors[name] = max(_distance(y, e), self.errors.get(name, 0.0))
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
