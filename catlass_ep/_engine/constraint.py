"""Holds a reply to its grammar, token by token, through llguidance."""

import bisect
from collections.abc import Collection, Mapping

import llguidance
import numpy as np

from catlass_ep._base.arrays import Array
from catlass_ep._base.errors import InputError
from catlass_ep._engine.params import SamplingParams
from catlass_ep._model.replies.grammar import LIMITS, explained, reply_grammar
from catlass_ep._model.replies.plan import ReplyPlan
from catlass_ep._model.replies.unique_items import UniqueItemsGuard, has_unique_items
from catlass_ep._model.tokenizer import Tokenizer


def token_bytes(tokenizer: Tokenizer, vocabulary: int, stop_ids: Collection[int]) -> llguidance.LLTokenizer:
    """What llguidance needs to know of a model's tokens. It takes a second or so."""
    if not (ends := sorted(id_ for id_ in stop_ids if id_ < vocabulary)):
        raise InputError("the model names no stop token, so nothing could end an answer under a grammar")
    try:
        return llguidance.LLTokenizer(tokenizer.description(), vocabulary, ends)
    except ValueError as error:
        raise InputError(f"llguidance cannot read the model's tokenizer: {error}") from None


def plain_grammar(tokens: llguidance.LLTokenizer, params: SamplingParams) -> "CompiledGrammar":
    """For an answer that follows the schema or the grammar from its first token."""
    return CompiledGrammar(tokens, ReplyPlan(json_schema=params.json_schema, grammar=params.grammar), {})


def plain_constraint(tokens: llguidance.LLTokenizer, params: SamplingParams) -> "Constraint":
    return plain_grammar(tokens, params).constraint()


class CompiledGrammar:
    """It serves any number of replies."""

    def __init__(self, tokens: llguidance.LLTokenizer, plan: ReplyPlan, added_ids: Mapping[str, int]) -> None:
        self._plan = plan
        self._what = (
            "grammar" if plan.grammar else "json_schema" if plan.json_schema else "the tools' grammar"
        )
        special_ids = {
            text: id_
            for text, id_ in added_ids.items()
            if id_ < tokens.vocab_size and tokens.is_special_token(id_)
        }
        self._matcher = llguidance.LLMatcher(
            tokens, reply_grammar(plan, special_ids), log_level=0, limits=LIMITS
        )
        _check(self._matcher, self._what)
        self._spellings = _Spellings(tokens) if has_unique_items(plan) else None

    def constraint(self) -> "Constraint":
        if self._spellings is None:
            return Constraint(self._matcher.deep_copy(), self._what)
        guard = UniqueItemsGuard(self._plan)
        return _UniqueItemsConstraint(self._matcher.deep_copy(), self._what, guard, self._spellings)


class Constraint:
    def __init__(self, matcher: llguidance.LLMatcher, what: str) -> None:
        """``what`` names the grammar in an error."""
        self._matcher = matcher
        self._what = what

    def allowed(self) -> Array:
        """Whether each token may come next."""
        mask = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8) != 0
        _check(self._matcher, self._what)
        return np.asarray(mask)

    def add(self, token: int) -> None:
        self._matcher.consume_token(token)
        _check(self._matcher, self._what)


class _Spellings:
    """The bytes of every token, sorted, so that those with a common start lie together."""

    def __init__(self, tokens: llguidance.LLTokenizer) -> None:
        self.of_token = [tokens.decode_bytes([id_]) for id_ in range(tokens.vocab_size)]
        self._ids = sorted(range(tokens.vocab_size), key=self.of_token.__getitem__)

    def starting_with(self, start: bytes) -> list[int]:
        def head(id_: int) -> bytes:
            return self.of_token[id_][: len(start)]

        return self._ids[
            bisect.bisect_left(self._ids, start, key=head) : bisect.bisect(self._ids, start, key=head)
        ]


class _UniqueItemsConstraint(Constraint):
    def __init__(
        self, matcher: llguidance.LLMatcher, what: str, guard: UniqueItemsGuard, spellings: _Spellings
    ) -> None:
        super().__init__(matcher, what)
        self._guard = guard
        self._spellings = spellings

    def allowed(self) -> Array:
        mask = super().allowed()
        for start in self._guard.forbidden():
            mask[self._spellings.starting_with(start)] = False
        if not mask.any():
            raise InputError(
                "uniqueItems could not be enforced: the model began an item that can only repeat one"
            )
        return mask

    def add(self, token: int) -> None:
        super().add(token)
        self._guard.add_bytes(self._spellings.of_token[token])


def _check(matcher: llguidance.LLMatcher, what: str) -> None:
    if matcher.is_error():
        raise InputError(f"{what} cannot be used: {explained(matcher.get_error())}")
