"""Something to run a model on, for profiling and tuning."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import onnxruntime as ort

from catlass_ep._base.arrays import run_session
from catlass_ep._base.errors import InputError, plain_ort_errors
from catlass_ep._engine.engine import Engine, tokens_of
from catlass_ep._engine.params import SamplingParams
from catlass_ep._engine.runners import open_runner
from catlass_ep._model.folder import ModelFolder
from catlass_ep._model.tokenizer import Tokenizer
from catlass_ep._provider.options import Options
from catlass_ep._provider.session import create_session, quiet_session_options
from catlass_ep._tools.compare.texts import sample_text
from catlass_ep._tools.feeds import DEFAULT_SIZE, checked_feeds, generate_feeds, load_feeds
from catlass_ep._tools.timing import random_prompt

# After a prefill, the phase "decode" may run this many times.
DECODE_STEPS = 6
# Each phase runs the model once. A phase that comes later may build on the one before it.
Phases = dict[str, Callable[[], object]]


def turn_taking_options() -> ort.SessionOptions:
    """For a session that is timed in turns with others: its threads rest between its runs."""
    sess_options = quiet_session_options()
    sess_options.add_session_config_entry("session.force_spinning_stop", "1")
    return sess_options


def _prompt(folder: ModelFolder, length: int) -> list[int]:
    """Real text if it can be had: random tokens would choose other experts."""
    has_tokenizer = (folder.path / "tokenizer.json").is_file()
    ids = Tokenizer(folder.path).encode(sample_text(), False, None) if has_tokenizer else []
    if not ids or max(ids) >= folder.vocabulary:
        return random_prompt(length, folder.vocabulary)
    return [ids[index % len(ids)] for index in range(length)]


@dataclass(frozen=True)
class Workload:
    """A decoder gets a prefill and one decode step. Any other model gets the given or generated inputs."""

    model: Path
    prefill: int = DEFAULT_SIZE
    inputs: str | None = None
    sizes: dict[str, int] | None = None

    def open(self, options: Options, takes_turns: bool = False) -> tuple[ort.InferenceSession, Phases]:
        # Every command imports this module, and most need not load onnx.
        from catlass_ep._tools.decoders import find_model

        sess_options = turn_taking_options() if takes_turns else quiet_session_options()
        has_own_inputs = self.inputs is not None or bool(self.sizes)
        graph, folder = find_model(self.model, has_own_inputs)
        if folder and not has_own_inputs:
            runner = open_runner(folder, options, sess_options)
            if runner.states:
                return self._open_decoder(Engine(runner))
            session = runner.session
        else:
            session = create_session(graph, options, sess_options)
        if self.inputs is None:
            feeds = generate_feeds(session, self.sizes or {})
        else:
            feeds = checked_feeds(session, load_feeds(self.inputs), self.inputs)

        def run() -> None:
            with plain_ort_errors(
                f"{self.model}, on {self.inputs or 'generated inputs (see --inputs and --dim)'}"
            ):
                run_session(session, feeds)

        return session, {"run": run}

    def _open_decoder(self, engine: Engine) -> tuple[ort.InferenceSession, Phases]:
        if self.prefill + DECODE_STEPS > engine.folder.context:
            raise InputError(
                f"--prefill is {self.prefill}, but the model's context holds {engine.folder.context}, "
                f"of which decoding needs {DECODE_STEPS}"
            )
        prompt = _prompt(engine.folder, self.prefill)
        params = SamplingParams(1 + DECODE_STEPS, ignore_eos=True, speculate=False)
        tokens: Iterator[int] = iter([0])

        def prefill() -> None:
            nonlocal tokens
            # The engine must not run ahead, or one phase would do the next one's work.
            tokens = tokens_of(engine.follow([engine.request(prompt, params, owner=None)], steps_ahead=1))
            next(tokens)

        return engine.session, {f"prefill {self.prefill}": prefill, "decode": lambda: next(tokens)}
