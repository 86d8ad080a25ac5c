"""The guesses that one step checks for one sequence."""

from catlass_ep._engine.step import ROOT


class GuessTree:
    """Guessed tokens, numbered as they were added. The parent ROOT is the sequence's last token."""

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.parents: list[int] = []
        self.chances = {ROOT: 1.0}  # that a node and all of its ancestors are right
        self.children: dict[tuple[int, int], int] = {}  # by parent and token

    def __len__(self) -> int:
        return len(self.tokens)

    def add(self, token: int, parent: int, chance: float) -> int:
        """Returns the new node, or the equal one that is there already."""
        node = self.children.setdefault((parent, token), len(self.tokens))
        if node == len(self.tokens):
            self.tokens.append(token)
            self.parents.append(parent)
        self.chances[node] = max(self.chances.get(node, 0), chance)
        return node

    @property
    def is_chain(self) -> bool:
        return all(parent == node - 1 for node, parent in enumerate(self.parents))

    def best_chain(self) -> "GuessTree":
        """The branch that is expected to give the most tokens."""
        paths: dict[int, list[int]] = {ROOT: []}
        for node, parent in enumerate(self.parents):
            paths[node] = [*paths[parent], node]
        chain = GuessTree()
        for node in max(paths.values(), key=lambda path: sum(self.chances[node] for node in path)):
            chain.add(self.tokens[node], len(chain) - 1, self.chances[node])
        return chain
