"""The guesses of what follows one sequence."""

from collections.abc import Iterable

from catlass_ep._engine.step import ROOT

# The confidence in a token that a grammar forces. The model may still split that text into other tokens.
SURE = 0.95


class GuessTree:
    """Guessed tokens, numbered as they were added. The parent ROOT is the sequence's last token."""

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.parents: list[int] = []
        self.confidences: list[float] = []  # the chance that a node is right, if its parent is
        self.children: dict[tuple[int, int], int] = {}  # by parent and token

    def __len__(self) -> int:
        return len(self.tokens)

    def add(self, token: int, parent: int, confidence: float) -> int:
        """Returns the new node. If an equal one is there already, that gets the new confidence."""
        node = self.children.setdefault((parent, token), len(self.tokens))
        if node < len(self.tokens):
            self.confidences[node] = confidence
        else:
            self.tokens.append(token)
            self.parents.append(parent)
            self.confidences.append(confidence)
        return node

    def chances(self, trust: float = 1) -> list[float]:
        """For each node, the chance that it and all of its ancestors are right.

        ``trust`` multiplies the odds of each confidence.
        """
        chances: list[float] = []
        for parent, confidence in zip(self.parents, self.confidences, strict=True):
            trusted = trust * confidence / (trust * confidence + 1 - confidence)
            chances.append(trusted if parent == ROOT else trusted * chances[parent])
        return chances

    @property
    def is_chain(self) -> bool:
        return self.parents == list(range(ROOT, len(self.parents) - 1))

    def span_parents(self, certain: int) -> list[int] | None:
        """``Span.parents`` for this tree behind ``certain`` tokens of the sequence. A chain needs none."""
        if self.is_chain:
            return None
        return [*range(ROOT, certain - 1), *(certain + parent for parent in self.parents)]

    def likeliest_first(self, chances: list[float]) -> list[int]:
        """All nodes. None comes before its parent."""
        return sorted(range(len(chances)), key=chances.__getitem__, reverse=True)

    def best_branch(self, chances: list[float]) -> list[int]:
        """The nodes of the branch that is expected to give the most tokens."""
        paths: dict[int, list[int]] = {ROOT: []}
        for node, parent in enumerate(self.parents):
            paths[node] = [*paths[parent], node]
        return max(paths.values(), key=lambda path: sum(chances[node] for node in path))

    def subtree(self, nodes: Iterable[int]) -> "GuessTree":
        """A tree of these nodes alone, in this order. Each must come after its parent."""
        tree = GuessTree()
        renumbered = {ROOT: ROOT}
        for node in nodes:
            parent = renumbered[self.parents[node]]
            renumbered[node] = tree.add(self.tokens[node], parent, self.confidences[node])
        return tree
