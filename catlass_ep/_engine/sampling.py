"""Picks the next token. The arithmetic is in csrc/sampling/."""

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn, Protocol

import numpy as np
import numpy.typing as npt

from catlass_ep import _native
from catlass_ep._base.errors import InputError
from catlass_ep._engine.params import SamplingParams

Logits = npt.NDArray[np.float32]


class Logprob(NamedTuple):
    """A token's log-probability as the model gives it, before penalties, temperature and any grammar."""

    token: int
    logprob: float
    top: dict[int, float]  # the likeliest tokens, in falling order


def logprob_of(token: int, logits: Logits, alternatives: int, isa: str = "auto") -> Logprob:
    largest, found = _native.log_probabilities(logits, token, alternatives, isa)
    if not found:
        _refuse(largest)
    _, logprob = found.pop()
    return Logprob(token, logprob, dict(found))


class TokenFilter(Protocol):
    """Holds an answer to a grammar. All methods are called on the engine's thread."""

    def allowed(self) -> bytes:
        """A bit for each token, set if it may come next. Token 0 has the first byte's lowest bit."""

    def forced(self) -> list[int]:
        """The tokens that must come next, if there are any."""

    def add(self, token: int) -> None: ...


class Sampler:
    """Draws the token with the largest logit / temperature + noise, as csrc/sampling/noise.h explains.

    Every instruction set gives the same tokens, so only tests and benchmarks name an ``isa``.
    """

    def __init__(
        self,
        params: SamplingParams,
        prompt: Sequence[int] = (),
        constraint: TokenFilter | None = None,
        isa: str = "auto",
    ) -> None:
        is_filtered = params.top_k is not None or params.top_p is not None or params.min_p > 0
        default_temperature = 1.0 if is_filtered else 0.0
        self.temperature = default_temperature if params.temperature is None else params.temperature
        self.key = int(np.random.SeedSequence(params.seed).generate_state(1, np.uint64)[0])
        self.position = 0  # in the answer, of the next token to pick
        self._constraint = constraint
        self._allowed = b""  # the constraint's mask at this position, once it has been asked for
        self._native = _native.Sampler(
            key=self.key,
            temperature=self.temperature,
            top_k=min(params.top_k or sys.maxsize, sys.maxsize),
            top_p=params.top_p or 1.0,
            min_p=params.min_p,
            repetition_penalty=params.repetition_penalty,
            presence_penalty=params.presence_penalty,
            frequency_penalty=params.frequency_penalty,
            biases=dict(params.logit_bias or {}),
            prompt=sorted(set(prompt)) if params.repetition_penalty != 1 else [],
            isa=isa,
        )

    def pick(self, logits: Logits) -> int:
        """Samples the next token, and records it for the penalties and the grammar."""
        largest, best = self._native.choose(logits, self.allowed_bits(), self.position, 1)
        if not best:
            _refuse(largest)
        token, _ = best[0]
        self.position += 1
        self._native.add(token)
        if self._constraint:
            self._allowed = b""
            self._constraint.add(token)
        return token

    def likeliest(self, logits: Logits, ahead: int, count: int) -> list[tuple[int, float]]:
        """Ranks a proposer's logits for the token ``ahead`` places after the next, and changes no state.

        Gives up to ``count`` tokens that the settings allow, best first, each with its logit / temperature +
        noise, or with its logit when greedy. ``pick`` will use the same noise there, so it mostly agrees if
        the logits are alike. Penalties count only picked tokens, and the grammar knows only the next.
        """
        allowed = b"" if ahead else self.allowed_bits()
        _, best = self._native.choose(logits, allowed, self.position + ahead, count)
        return best

    def forced_tokens(self) -> list[int]:
        """The tokens that ``pick`` will give next whatever the logits, since the grammar allows no others."""
        return self._constraint.forced() if self._constraint else []

    def allowed_bits(self) -> bytes:
        """The grammar's mask for the next token, as TokenFilter gives it. Empty without a grammar."""
        if self._constraint and not self._allowed:
            self._allowed = self._constraint.allowed()
        return self._allowed


def largest_logits(logits: npt.NDArray[Any]) -> npt.NDArray[Any]:
    """Each row's largest logit, as a column. Raises an error if one is not finite."""
    largest: npt.NDArray[Any] = logits.max(axis=-1, keepdims=True)
    if not np.isfinite(largest).all():
        _refuse(largest[~np.isfinite(largest)][0])
    return largest


def _refuse(logit: float) -> NoReturn:
    raise InputError(
        f"the model gave a logit of {logit}; either a weight is not finite, or a key or value is too large "
        "for an fp16 cache, which exporting with --kv-cache fp32 mends"
    )
