"""Constrained decoding: llguidance says at each step which tokens the reply's grammar allows."""

import bisect
from collections.abc import Collection, Mapping

import llguidance

from catlass_ep._base.errors import InputError
from catlass_ep._engine.params import SamplingParams
from catlass_ep._model.replies.grammar import LIMITS, reply_grammar, short_error
from catlass_ep._model.replies.plan import ReplyPlan
from catlass_ep._model.replies.unique_items import UniqueItemsGuard, has_unique_items
from catlass_ep._model.tokenizer import Tokenizer


def token_bytes(tokenizer: Tokenizer, vocabulary: int, stop_ids: Collection[int]) -> llguidance.LLTokenizer:
    """Builds llguidance's table of each token's bytes, which takes about a second."""
    ends = sorted(id_ for id_ in stop_ids if id_ < vocabulary)
    if not ends:
        raise InputError("the model names no stop token, so nothing could end an answer under a grammar")
    try:
        return llguidance.LLTokenizer(tokenizer.to_json(), vocabulary, ends)
    except ValueError as error:
        raise InputError(f"llguidance cannot read the model's tokenizer: {error}") from None


def plain_grammar(tokens: llguidance.LLTokenizer, params: SamplingParams) -> "CompiledGrammar":
    """The grammar of an answer outside a chat, which has neither reasoning nor tool calls."""
    return CompiledGrammar(tokens, ReplyPlan(json_schema=params.json_schema, grammar=params.grammar), {})


def plain_constraint(tokens: llguidance.LLTokenizer, params: SamplingParams) -> "Constraint":
    return plain_grammar(tokens, params).constraint()


class CompiledGrammar:
    """A grammar that is compiled once, and gives a fresh ``Constraint`` for each reply."""

    def __init__(self, tokens: llguidance.LLTokenizer, plan: ReplyPlan, added_ids: Mapping[str, int]) -> None:
        self._plan = plan
        self._name = (
            "grammar" if plan.grammar else "json_schema" if plan.json_schema else "the tools' grammar"
        )
        in_vocabulary = {text: id_ for text, id_ in added_ids.items() if id_ < tokens.vocab_size}
        special_ids = {text: id_ for text, id_ in in_vocabulary.items() if tokens.is_special_token(id_)}
        grammar = reply_grammar(plan, special_ids)
        self._matcher = llguidance.LLMatcher(tokens, grammar, log_level=0, limits=LIMITS)
        _check(self._matcher, self._name)
        self._token_index = _TokenIndex(tokens) if has_unique_items(plan) else None

    def constraint(self) -> "Constraint":
        if self._token_index is None:
            return Constraint(self._matcher.deep_copy(), self._name)
        guard = UniqueItemsGuard(self._plan)
        return _UniqueItemsConstraint(self._matcher.deep_copy(), self._name, guard, self._token_index)


class Constraint:
    def __init__(self, matcher: llguidance.LLMatcher, name: str) -> None:
        """Tracks one reply's position in its grammar. Errors call that grammar ``name``."""
        self._matcher = matcher
        self._name = name

    def allowed(self) -> bytes:
        """A bit for each token, set if it may come next."""
        mask = self._matcher.compute_bitmask()
        _check(self._matcher, self._name)
        return mask

    def forced(self) -> list[int]:
        tokens = self._matcher.compute_ff_tokens()
        _check(self._matcher, self._name)
        return tokens

    def add(self, token: int) -> None:
        self._matcher.consume_token(token)
        _check(self._matcher, self._name)


class _TokenIndex:
    """Finds the tokens whose bytes start with a given prefix, by binary search."""

    def __init__(self, tokens: llguidance.LLTokenizer) -> None:
        self.bytes_of = [tokens.decode_bytes([id_]) for id_ in range(tokens.vocab_size)]
        self._ids = sorted(range(tokens.vocab_size), key=self.bytes_of.__getitem__)

    def starting_with(self, start: bytes) -> list[int]:
        def head(id_: int) -> bytes:
            return self.bytes_of[id_][: len(start)]

        first = bisect.bisect_left(self._ids, start, key=head)
        end = bisect.bisect_right(self._ids, start, key=head)
        return self._ids[first:end]


class _UniqueItemsConstraint(Constraint):
    def __init__(
        self, matcher: llguidance.LLMatcher, name: str, guard: UniqueItemsGuard, token_index: _TokenIndex
    ) -> None:
        super().__init__(matcher, name)
        self._guard = guard
        self._token_index = token_index

    def allowed(self) -> bytes:
        mask = bytearray(super().allowed())
        for start in self._guard.forbidden():
            for token in self._token_index.starting_with(start):
                mask[token // 8] &= ~(1 << token % 8)
        if mask.count(0) == len(mask):
            raise InputError(
                "uniqueItems could not be enforced: the model began an item that can only repeat one"
            )
        return bytes(mask)

    def add(self, token: int) -> None:
        super().add(token)
        self._guard.add_bytes(self._token_index.bytes_of[token])


def _check(matcher: llguidance.LLMatcher, name: str) -> None:
    if matcher.is_error():
        raise InputError(f"{name} cannot be used: {short_error(matcher.get_error())}")
