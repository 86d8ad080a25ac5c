"""The proposers that an engine has."""

from catlass_ep._engine.guesser import Guesser
from catlass_ep._engine.proposers.draft import Draft
from catlass_ep._engine.proposers.further_tokens import FurtherTokens
from catlass_ep._engine.proposers.guesser_proposer import GuesserProposer
from catlass_ep._engine.proposers.proposer import Proposer
from catlass_ep._engine.runners import Runner
from catlass_ep._model.folder import FURTHER_TOKENS_GRAPH


def proposers_for(
    model: Runner, guesser: Guesser | None, draft: Runner | None, max_length: int
) -> list[Proposer]:
    """The cheapest come first, since the later ones build on their guesses."""
    proposers: list[Proposer] = [GuesserProposer(model, guesser or Guesser({}, model, {}))]
    if draft and draft.folder.model.name == FURTHER_TOKENS_GRAPH:
        proposers.append(FurtherTokens(draft))
    elif draft:
        proposers.append(Draft(draft, model.folder.vocabulary, max_length))
    return proposers
