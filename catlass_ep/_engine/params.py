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
_Temperature = Annotated[float, number(0), must_be("0 (greedy) or a positive number")]
_TopK = Annotated[int, whole_number(1)]
_TopP = Annotated[float, number(0, 1), Field(gt=0), must_be("above 0 and at most 1")]
_Share = Annotated[float, number(0, 1)]
_Divisor = Annotated[float, number(0.01, 100)]
_Penalty = Annotated[float, number(-2, 2)]
_Bias = Annotated[float, number(-100, 100)]
_StopStrings = Annotated[
    tuple[Annotated[str, Field(min_length=1)], ...],
    BeforeValidator(_as_tuple),
    must_be("a text or a list of texts, none of them empty"),
]


@dataclass(frozen=True)
class Meaning:
    """For ``Annotated``: what a setting does, in the words of the command line's help."""

    text: str


@dataclass(frozen=True)
class SamplingParams:
    """How to sample: greedily, unless ``temperature``, ``top_k``, ``top_p`` or ``min_p`` is given.

    A field with a meaning is also a flag of `generate` and `serve`.
    """

    max_new_tokens: Annotated[Count, Meaning("the most tokens in an answer")] = 64
    ignore_eos: Annotated[SkipValidation[bool], Meaning("go on past the model's stop tokens")] = False
    stop: Annotated[_StopStrings, Meaning("end the answer before this text")] = ()
    temperature: Annotated[_Temperature | None, Meaning("sample at this temperature; 0 is greedy")] = None
    top_k: Annotated[_TopK | None, Meaning("sample from the N likeliest tokens")] = None
    top_p: Annotated[_TopP | None, Meaning("sample from the likeliest tokens that add up to X")] = None
    seed: Annotated[Count | None, Meaning("the same seed gives the same sample")] = None
    speculate: Annotated[
        SkipValidation[bool | None],
        Meaning("guess tokens, so that the same answer comes sooner; default: where it pays"),
    ] = None
    min_p: Annotated[_Share, Meaning("sample from tokens at least X times as likely as the likeliest")] = 0.0
    repetition_penalty: Annotated[
        _Divisor, Meaning("divides the logits of the tokens that occur in the prompt or the answer")
    ] = 1.0
    presence_penalty: Annotated[
        _Penalty, Meaning("subtracted from the logit of each token that occurs in the answer")
    ] = 0.0
    frequency_penalty: Annotated[
        _Penalty, Meaning("subtracted from a token's logit for each time that it occurs in the answer")
    ] = 0.0
    logit_bias: Annotated[AnyMapping | None, Meaning("add a bias to the logit of a token's id")] = None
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
