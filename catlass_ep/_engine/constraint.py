"""Holds an answer to a JSON schema or a grammar, through llguidance."""

from collections.abc import Collection
from typing import Any

import llguidance
import numpy as np

from catlass_ep._base.arrays import Array
from catlass_ep._base.errors import InputError
from catlass_ep._engine.params import SamplingParams
from catlass_ep._model.tokenizer import Tokenizer


def token_bytes(tokenizer: Tokenizer, vocabulary: int, stop_ids: Collection[int]) -> llguidance.LLTokenizer:
    """What llguidance needs to know of a model's tokens. It takes a second or so."""
    if not (ends := sorted(id_ for id_ in stop_ids if id_ < vocabulary)):
        raise InputError("the model names no stop token, so nothing could end an answer under a grammar")
    try:
        return llguidance.LLTokenizer(tokenizer.description(), vocabulary, ends)
    except ValueError as error:
        raise InputError(f"llguidance cannot read the model's tokenizer: {error}") from None


class Constraint:
    def __init__(self, tokens: llguidance.LLTokenizer, params: SamplingParams) -> None:
        self._what = "grammar" if params.json_schema is None else "json_schema"
        try:
            self._matcher = llguidance.LLMatcher(tokens, _grammar_of(params), log_level=0)
        except Exception as error:  # its reader of GBNF raises nothing narrower
            raise InputError(f"{self._what} cannot be used: {str(error)[:400]}") from None
        self._check()

    def allowed(self) -> Array:
        """Whether each token may come next."""
        mask = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8) != 0
        self._check()
        return np.asarray(mask)

    def add(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise InputError(f"{self._what} cannot be used: {self._matcher.get_error()[:400]}")


def _grammar_of(params: SamplingParams) -> str:
    if params.json_schema is None:
        return llguidance.grammar_from("gbnf", params.grammar or "")
    # With free white space, a small model may write nothing else.
    style: Any = {
        "whitespace_flexible": False,
        "item_separator": ", ",
        "key_separator": ": ",
    }
    return llguidance.LLMatcher.grammar_from_json_schema(dict(params.json_schema), defaults=style)
