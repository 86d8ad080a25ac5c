"""The fields that say how an answer is sampled. They are the same in every API."""

from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, field_validator

from catlass_ep._base.validation import ListOf, must_be
from catlass_ep._engine.params import SamplingParams
from catlass_ep._serve.bodies import RequestBody
from catlass_ep._serve.errors import Refusal

MOST_STOPS = 16
LONGEST_STOP = 256
MOST_BIASES = 65_536  # entries of logit_bias times answers, since each answer has its own copy
# Fields that have the same name and the same limits in SamplingParams.
_SAME_LIMITS = ("temperature", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty")


def _token_biases(biases: Any) -> Any:
    """Converts the keys of logit_bias, which JSON writes as strings, to token ids, and checks the limits."""
    if not isinstance(biases, dict):
        return biases
    by_id = {int(key) if key.isdecimal() and len(key) < 10 else key: bias for key, bias in biases.items()}
    return SamplingParams(logit_bias=by_id).logit_bias


def _stop_texts(stop: str | list[str], info: ValidationInfo) -> list[str]:
    texts = [stop] if isinstance(stop, str) else stop
    if len(texts) > MOST_STOPS or any(len(text) > LONGEST_STOP for text in texts):
        raise ValueError(
            f"{info.field_name} may have {MOST_STOPS} texts, each of up to {LONGEST_STOP} characters"
        )
    return [text for text in texts if text]


Stops = Annotated[str | ListOf[str], must_be("a text or a list of texts"), AfterValidator(_stop_texts)]


class SamplingBody(RequestBody):
    """An API that lacks one of these fields gets it as an extension."""

    stream: bool = False
    seed: int | None = None
    logit_bias: Annotated[dict[int, float], BeforeValidator(_token_biases)] = Field(default_factory=dict)
    temperature: float | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    ignore_eos: bool | None = None
    grammar: str | None = None

    @field_validator(*_SAME_LIMITS)
    @classmethod
    def _check_limits(cls, value: Any, info: ValidationInfo) -> Any:
        SamplingParams(**{str(info.field_name): value})
        return value

    def sampling_settings(self, answers: int = 1, **further: Any) -> dict[str, Any]:
        """The keywords for ``SamplingParams`` that this body sets, and the ``further`` ones except None."""
        biases = answers * len(self.logit_bias)
        if biases > MOST_BIASES:
            message = f"logit_bias has {biases:,} entries over all answers, but the limit is {MOST_BIASES:,}"
            raise Refusal(message, "logit_bias")
        same_names = {*_SAME_LIMITS, "top_p", "top_k", "ignore_eos", "grammar"}
        settings = self.model_dump(include=same_names, exclude_none=True)
        if self.top_k in (0, -1):
            settings["top_k"] = None
        if self.top_p == 0:
            # A top_p of 0 keeps only the likeliest token. SamplingParams refuses 0, so use top_k instead.
            settings |= {"top_p": None, "top_k": 1}
        given = {
            "seed": None if self.seed is None else self.seed % 2**64,
            "logit_bias": self.logit_bias or None,
            **further,
        }
        return settings | {name: value for name, value in given.items() if value is not None}
