"""The settings of a request: how its tokens are chosen, and when its answer ends."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, SkipValidation

from catlass_ep._base.errors import InputError, refuse_unknown
from catlass_ep._base.validation import AnyMapping, check_fields, checked, must_be, number, whole_number


def _as_tuple(stop: Any) -> Any:
    return tuple(stop) if isinstance(stop, Iterable) and not isinstance(stop, str) else (stop,)


Count = Annotated[int, whole_number(0)]
LogprobCount = Annotated[int, whole_number(0, 20)]
_Penalty = Annotated[float, number(-2, 2)]
_Bias = Annotated[float, number(-100, 100)]
_StopStrings = Annotated[
    tuple[Annotated[str, Field(min_length=1)], ...],
    BeforeValidator(_as_tuple),
    must_be("a text or a list of texts, none of them empty"),
]


@dataclass(frozen=True)
class SamplingParams:
    """How to sample: greedily, unless ``temperature``, ``top_k``, ``top_p`` or ``min_p`` is given."""

    max_new_tokens: Count = 64
    ignore_eos: SkipValidation[bool] = False  # go on past the model's stop tokens
    stop: _StopStrings = ()  # the answer ends before any of these texts
    temperature: Annotated[float, number(0), must_be("0 (greedy) or a positive number")] | None = None
    top_k: Annotated[int, whole_number(1)] | None = None
    top_p: Annotated[float, number(0, 1), Field(gt=0), must_be("above 0 and at most 1")] | None = None
    seed: Count | None = None
    # Speculative decoding, which leaves the answer as it is. None uses it wherever it is faster.
    speculate: SkipValidation[bool | None] = None
    # Tokens that are less likely than this share of the likeliest are left out.
    min_p: Annotated[float, number(0, 1)] = 0.0
    # Divides the logits of the tokens that occur in the prompt or the answer.
    repetition_penalty: Annotated[float, number(0.01, 100)] = 1.0
    presence_penalty: _Penalty = 0.0  # subtracted from the logit of each token that occurs in the answer
    frequency_penalty: _Penalty = 0.0  # the same, but once for each occurrence
    logit_bias: AnyMapping | None = None  # token id -> what is added to its logit
    logprobs: LogprobCount | None = None  # report log-probabilities, with this many alternatives
    json_schema: AnyMapping | None = None
    grammar: str | None = None  # in Lark's syntax, or llama.cpp's GBNF

    def __post_init__(self) -> None:
        check_fields(self)
        # One entry at a time, because pydantic would report every wrong entry of a large dict.
        for token, bias in (self.logit_bias or {}).items():
            checked(Count, token, "a key of logit_bias")
            checked(_Bias, bias, f"logit_bias[{token}]")
        if self.json_schema is not None and self.grammar is not None:
            raise InputError("json_schema and grammar cannot go together")

    @property
    def has_grammar(self) -> bool:
        return self.json_schema is not None or self.grammar is not None

    def for_sample(self, index: int) -> Self:
        """The settings for one of several answers to a prompt, which must differ in their seeds."""
        return self if self.seed is None else replace(self, seed=self.seed + index)

    @classmethod
    def from_settings(cls, caller: str, settings: Mapping[str, Any], others: Iterable[str] = ()) -> Self:
        """Reads a user's keywords. ``others`` are the caller's further keywords, to suggest after a typo."""
        refuse_unknown(caller, settings, [*(field.name for field in fields(cls)), *others])
        stop = checked(_StopStrings | None, settings.get("stop"), "stop")
        return cls(**{**settings, "stop": stop or ()})
