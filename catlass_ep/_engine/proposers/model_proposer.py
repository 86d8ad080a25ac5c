"""What the proposers that run a small model share: they grow the tree in passes, for as long as that pays.

A pass runs the small model on the likeliest nodes that it has not seen, and gives each of them children.
Where an earlier proposer has left guesses, one pass thus corrects several levels and adds one more.
"""

import math
import time
import weakref
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from catlass_ep._base.arrays import Array
from catlass_ep._base.errors import InputError
from catlass_ep._engine.cache import CacheManager
from catlass_ep._engine.guess_tree import SURE, GuessTree
from catlass_ep._engine.proposers.pass_costs import PassCosts, PickRecord
from catlass_ep._engine.proposers.proposer import Budget, Proposer
from catlass_ep._engine.runners import Runner
from catlass_ep._engine.sequence import TokenSequence
from catlass_ep._engine.states.kind import SequenceCache
from catlass_ep._engine.step import ROOT, Span

MAX_PASS_GUESSES = 15
# A step's first pass also computes about this many tokens at most that the small model has not seen.
MAX_NEW_TOKENS = 12
_CHILDREN = 8
# The model's pick is the small model's favourite more often than the latter's probabilities say, so those are
# taken at this temperature.
_SHARPENING = 0.85
# This share of the doubt about the favourite goes to tokens that are not among the children.
_OUTSIDE = 0.16


class Pass(NamedTuple):
    """Rows of the tree for one run. The first pass begins with ROOT, which is the sequence's last token."""

    ancestors: list[int]  # seen by earlier passes, and computed again only for their descendants
    nodes: list[int]  # those that get logits

    @property
    def size(self) -> int:
        return len(self.ancestors) + len(self.nodes)

    def with_node(self, tree: GuessTree, node: int) -> "Pass":
        missing: list[int] = []
        parent = tree.parents[node]
        while parent != ROOT and parent not in self.nodes and parent not in self.ancestors:
            missing.insert(0, parent)
            parent = tree.parents[parent]
        return Pass(self.ancestors + missing, [*self.nodes, node])

    @property
    def guesses(self) -> list[int]:
        return [node for node in self.ancestors + self.nodes if node != ROOT]

    def span(self, tree: GuessTree, cache: SequenceCache, certain: Sequence[int]) -> Span:
        """``certain`` has the sequence's last tokens, as far as the cache lacks them."""
        guesses = tree.subtree(self.guesses)
        end = cache.length + len(certain) + len(guesses)
        return Span(
            [*certain, *guesses.tokens],
            end,
            cache.pages,
            len(self.nodes),
            end,
            guesses.span_parents(len(certain)),
            guesses=len(guesses),
        )


class ModelProposer(Proposer):
    # Whether a node's row needs an output of its parent's, so that a pass goes only one level deeper.
    needs_parents_output = False

    def __init__(self, runner: Runner, model_vocabulary: int) -> None:
        self._runner = runner
        self._vocabulary = min(runner.folder.vocabulary, model_vocabulary)
        self._can_branch = CacheManager(runner, 1).can_branch
        self._costs = PassCosts()
        self._records: weakref.WeakKeyDictionary[TokenSequence, PickRecord] = weakref.WeakKeyDictionary()

    @abstractmethod
    def _room(self, sequence: TokenSequence) -> int:
        """How many guesses a pass may hold. If that is negative, even the last token does not fit."""

    @abstractmethod
    def _prepare(self, sequence: TokenSequence) -> bool:
        """Called before a step's first pass. Returns False if there can be none."""

    @abstractmethod
    def _run(self, sequence: TokenSequence, tree: GuessTree, rows: Pass) -> Array:
        """The logits after each of ``rows.nodes``."""

    def propose(self, sequence: TokenSequence, tree: GuessTree, budget: Budget) -> None:
        record = self._records.get(sequence) or self._records.setdefault(sequence, PickRecord())
        record.check(sequence.tokens)
        room = min(self._room(sequence), MAX_PASS_GUESSES)
        growth = _Growth(sequence, tree, budget, record)
        self._costs.start_step()
        while room >= 0 and (rows := self._best_pass(growth, room)):
            size = growth.size_of(rows)
            if ROOT in rows.nodes:
                start = time.perf_counter()
                is_ready = self._prepare(sequence)
                self.setup_seconds = time.perf_counter() - start
                if not is_ready:
                    return
            start = time.perf_counter()
            logits = self._run(sequence, tree, rows)[:, : self._vocabulary]
            if not math.isfinite(logits[0].max()):
                raise InputError(f"{self._runner.folder.model} gave a logit of {logits[0].max()} for a guess")
            growth.add_children(rows.nodes, logits)
            self._costs.time_pass(size, time.perf_counter() - start)

    def _best_pass(self, growth: "_Growth", room: int) -> Pass | None:
        """The pass that saves the most time, if any does."""
        best = None
        best_saving = 0.0
        for rows, gain in self._passes(growth, room):
            if self._costs.needs_trial:
                return rows
            saving = gain * growth.budget.token_seconds - self._costs.seconds(growth.size_of(rows))
            if saving > best_saving:
                best = rows
                best_saving = saving
        return best

    def _passes(self, growth: "_Growth", room: int) -> Iterator[tuple[Pass, float]]:
        """Yields passes with one more node each, and the right guesses that each is expected to bring."""
        tree = growth.tree
        budget = growth.budget
        chances = tree.chances()
        ranked = tree.likeliest_first(chances)
        # A new node is checked only if it pays for its row, and beats the last of those that fit.
        threshold = budget.min_chance
        if len(ranked) >= budget.max_guesses:
            threshold = max(threshold, chances[ranked[budget.max_guesses - 1]])
        # The confidence of each node's best child. A pass helps only where that child is wrong.
        favourites: dict[int, float] = {}
        for node in ranked:
            favourites.setdefault(tree.parents[node], tree.confidences[node])
        acceptance = growth.record.acceptance
        stop_ids = growth.sequence.request.stop_ids
        rows = Pass([], [])
        gain = 0.0
        if not growth.depths:
            rows = Pass([], [ROOT])
            gain = acceptance * (1 - favourites.get(ROOT, 0))
            yield rows, gain
        for node in ranked:
            if chances[node] * acceptance <= threshold or (rows.nodes and not self._can_branch):
                return
            parent = tree.parents[node]
            is_ready = parent in growth.depths or (parent in rows.nodes and not self.needs_parents_output)
            token = tree.tokens[node]
            if node in growth.depths or not is_ready or token in stop_ids or token >= self._vocabulary:
                continue
            rows = rows.with_node(tree, node)
            if rows.size > room:
                return
            gain += max(chances[node] * acceptance * (1 - favourites.get(node, 0)) - threshold, 0)
            yield rows, gain


class _Growth:
    """One sequence's tree, during one step."""

    def __init__(self, sequence: TokenSequence, tree: GuessTree, budget: Budget, record: PickRecord) -> None:
        self.sequence = sequence
        self.tree = tree
        self.budget = budget
        self.record = record
        self.depths: dict[int, int] = {}  # of the nodes that have had their pass
        self._new_tokens = min(len(sequence.tokens) - record.length, MAX_NEW_TOKENS)

    def size_of(self, rows: Pass) -> int:
        """The rows of the run, with the sequence's tokens that came since the small model last ran."""
        return rows.size + max(self._new_tokens - 1, 0) if ROOT in rows.nodes else rows.size

    def add_children(self, nodes: list[int], logits: Array) -> None:
        tree = self.tree
        earlier: dict[int, dict[int, float]] = {node: {} for node in nodes}
        for (parent, token), child in tree.children.items():
            if parent in earlier:
                earlier[parent][token] = tree.confidences[child]
        for node, row in zip(nodes, logits, strict=True):
            self.depths[node] = 0 if node == ROOT else self.depths[tree.parents[node]] + 1
            for token, confidence in self._confidences(node, row, earlier[node]).items():
                if confidence >= self.budget.min_chance or token in earlier[node]:
                    tree.add(token, node, confidence)

    def _confidences(self, node: int, logits: Array, earlier: dict[int, float]) -> dict[int, float]:
        """Of the node's children, by token. ``earlier`` has those that the earlier proposers gave."""
        sampler = self.sequence.request.sampler
        best = sampler.likeliest(logits, self.depths[node], _CHILDREN)
        if not best:
            return {}
        # The two models differ by about as much in their logits at any temperature.
        sharpness = (sampler.temperature or 1) / _SHARPENING
        highest = best[0][1]
        # An earlier guess that is not among the best counts as the last of them.
        scores = dict.fromkeys(earlier, best[-1][1] if len(best) == _CHILDREN else -math.inf) | dict(best)
        # Adding an earlier confidence to the logit predicts the model's pick better than any average does.
        weights = {
            token: math.exp((score - highest) * sharpness + earlier.get(token, 0))
            for token, score in scores.items()
        }
        total = sum(weights.values())
        favourite = max(weights, key=weights.__getitem__)
        scale = (1 - _OUTSIDE * (1 - weights[favourite] / total)) / total
        if node == ROOT:
            self.record.expect(len(self.sequence.tokens), favourite, scale * weights[favourite])
        trust = self.record.trust
        confidences = {}
        for token, weight in weights.items():
            before = earlier.get(token, 0)
            confidence = trust * scale * weight + (1 - trust) * before
            # An earlier guess that is sure never loses confidence.
            confidences[token] = max(confidence, before) if before >= SURE else confidence
        return confidences
