"""Has the model write the text that its guesser learns from: requests, and then the answers to them."""

from collections.abc import Callable, Iterator
from contextlib import closing

import ml_dtypes
import numpy as np

from catlass_ep._base.arrays import Array
from catlass_ep._base.errors import InputError
from catlass_ep._base.progress import note
from catlass_ep._engine.engine import Engine, run_to_end
from catlass_ep._engine.params import SamplingParams
from catlass_ep._engine.request import Request
from catlass_ep._engine.sampling import Sampler
from catlass_ep._engine.step import StepOutputs
from catlass_ep._model.graph_names import HIDDEN_STATES, LOGITS
from catlass_ep.export._guesser.openings import OPENINGS
from catlass_ep.export._guesser.transcript import ALTERNATIVES, TEMPERATURE, Answer

_REQUEST_TOKENS = 20
_SENTENCE_ENDS = (".", "?", "\n")
# A shorter answer has no place that two more tokens follow.
_SHORTEST_ANSWER = 3
_RANKER = Sampler(SamplingParams())


class _RecordedRequest(Request):
    def record(self, has_hidden_states: bool) -> None:
        self._has_hidden_states = has_hidden_states
        self._hidden_states: list[Array] = []
        self._best = np.full((self.limit, ALTERNATIVES, 2), (0, -np.inf))  # tokens with their logits
        self._recorded = 0

    @property
    def outputs(self) -> tuple[str, ...]:
        return (LOGITS, HIDDEN_STATES) if self._has_hidden_states else (LOGITS,)

    def observe(self, outputs: StepOutputs, row: int) -> None:
        if self._has_hidden_states:
            self._hidden_states.append(outputs[HIDDEN_STATES][row].astype(ml_dtypes.bfloat16))
        best = _RANKER.likeliest(outputs[LOGITS][row], 0, ALTERNATIVES)
        self._best[self._recorded, : len(best)] = best
        self._recorded += 1

    def answer_so_far(self) -> Answer:
        count = self._recorded
        best_tokens, logits = self._best[:count].transpose(2, 0, 1)
        return Answer(
            self.prompt,
            self.tokens[:count],
            self.sampler.key,
            self._hidden_states[:count],
            best_tokens.astype(np.int32),
            (logits - logits[:, :1]).astype(np.float32),
        )


class Writer:
    def __init__(self, engine: Engine, answer_tokens: int, seed: int | None) -> None:
        self._engine = engine
        self._answer_tokens = min(answer_tokens, engine.longest // 2)
        self._random = np.random.default_rng(seed)
        self._openings = self._shuffled_openings()
        self._stop_ids = engine.folder.stop_ids
        self._can_ask = True

    def write(self, count: int, wants_more: Callable[[], bool]) -> list[Answer]:
        """Up to ``count`` answers. After each token it asks whether to go on."""
        requests = [self._answer_request(prompt) for prompt in self._prompts(count)]
        with closing(self._engine.follow(requests)) as pieces:
            for _ in pieces:
                if not wants_more():
                    break
        answers = (request.answer_so_far() for request in requests)
        return [answer for answer in answers if len(answer.tokens) >= _SHORTEST_ANSWER]

    def _shuffled_openings(self) -> Iterator[str]:
        while True:
            yield from self._random.permutation(OPENINGS).tolist()

    def _params(self, tokens: int, temperature: float, stop: tuple[str, ...] = ()) -> SamplingParams:
        seed = int(self._random.integers(1 << 62))
        return SamplingParams(
            tokens, stop=stop, temperature=temperature, top_k=40, seed=seed, speculate=False
        )

    def _prompts(self, count: int) -> list[list[int]]:
        """A model can run on token ids alone, so one whose tokenizer fails starts from random tokens."""
        if self._can_ask:
            try:
                return self._written_prompts(count)
            except InputError as error:
                note(f"The guesser learns from text without prompts, and will help less, since {error}")
                self._can_ask = False
        return [
            [token] for token in self._random.integers(self._engine.folder.vocabulary, size=count).tolist()
        ]

    def _written_prompts(self, count: int) -> list[list[int]]:
        engine = self._engine
        tokenizer = engine.tokenizer
        self._stop_ids |= tokenizer.stop_ids
        openings = [next(self._openings) for _ in range(count)]
        requests = []
        for opening in openings:
            params = self._params(_REQUEST_TOKENS, 1, _SENTENCE_ENDS)
            requests.append(engine.request(self._unfinished_turn(opening), params, text=True))
        run_to_end(engine.follow(requests))
        prompts = []
        for index, (opening, request) in enumerate(zip(openings, requests, strict=True)):
            text = opening + tokenizer.decode(request.tokens).rstrip()
            # A model that reasons does so for every other request.
            skips = index % 2 == 1
            variables = {"enable_thinking": False} if skips else {}
            prompts.append(self._fitting(tokenizer.encode(text, skip_reasoning=skips, variables=variables)))
        return prompts

    def _unfinished_turn(self, opening: str) -> list[int]:
        """The prompt that the opening makes, without what the chat template puts after it."""
        tokenizer = self._engine.tokenizer
        ids = tokenizer.encode(opening)
        while len(ids) > 1 and opening in tokenizer.decode(ids[:-1]):
            ids.pop()
        return self._fitting(ids)

    def _fitting(self, prompt: list[int]) -> list[int]:
        return self._engine.checked_tokens(prompt[-max(self._engine.longest // 2, 1) :])

    def _answer_request(self, prompt: list[int]) -> _RecordedRequest:
        params = self._params(self._answer_tokens, TEMPERATURE)
        # With one owner, the requests share the cache of the chat template's opening.
        opening_length = self._engine.tokenizer.opening_length(prompt)
        request = _RecordedRequest(
            prompt,
            params,
            self._answer_tokens,
            Sampler(params),
            self._stop_ids,
            owner="",
            opening_length=opening_length,
        )
        request.record(HIDDEN_STATES in self._engine.runner.output_widths)
        return request
