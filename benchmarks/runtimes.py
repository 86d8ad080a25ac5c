"""Runs one engine in a process of its own, for contenders.py, and times its greedy answers.

The argument is a Setup, each line of input is a Job, and each line of output is a Result, all in JSON.
OpenVINO's venv has no catlass_ep, so each engine is imported only when it is opened.
"""

import ctypes
import json
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np

_LLAMA_CPP_CONTEXT = 4352
_LLAMA_CPP_BATCH = 512
_LLAMA_CPP_ERROR = 4  # a level of its log
# The peers' look-up: how many tokens must match, and how many are then guessed.
_MATCHED = 3
_GUESSED = 3


@dataclass(frozen=True)
class Setup:
    runtime: str  # a key of RUNTIMES
    path: str
    threads: int
    isa: str = "auto"  # for our kernels
    guesses: bool = False
    draft: str | None = None
    llama_cpp: str = ""  # the folder that prepare.llama_cpp gives


@dataclass(frozen=True)
class Job:
    prompt: list[int]
    count: int
    stop_ids: list[int]  # with none, the answer has exactly ``count`` tokens


@dataclass(frozen=True)
class Result:
    tokens: list[int]
    prefill_seconds: float  # until the first token
    decode_seconds: float  # from the first token to the last


Answerer = Callable[[Job], Result]


def _timed(tokens: Iterable[int], job: Job) -> Result:
    answer = []
    arrivals = []
    start = time.perf_counter()
    for token in tokens:
        if token in job.stop_ids:
            break
        arrivals.append(time.perf_counter())
        answer.append(token)
        if len(answer) == job.count:
            break
    return Result(answer, arrivals[0] - start, arrivals[-1] - arrivals[0])


def _open_catlass(setup: Setup) -> Answerer:
    import catlass_ep

    llm = catlass_ep.LLM(setup.path, {"isa": setup.isa}, setup.threads, draft=setup.draft)
    speculate = None if setup.guesses else False
    # A stream shares its cache with no other.
    return lambda job: _timed(llm.stream(job.prompt, job.count, not job.stop_ids, speculate=speculate), job)


def _open_genai(setup: Setup) -> Answerer:
    import onnxruntime_genai as genai

    config = genai.Config(setup.path)
    if setup.runtime == "genai on catlass_ep":
        import catlass_ep

        name = catlass_ep.get_ep_name()
        genai.register_execution_provider_library(name, catlass_ep.get_library_path())
        config.clear_providers()
        config.append_provider(name)
        config.set_provider_option(name, "isa", setup.isa)
        config.set_provider_option(name, "threads", str(setup.threads))
    session_options = {"intra_op_num_threads": setup.threads}
    config.overlay(json.dumps({"model": {"decoder": {"session_options": session_options}}}))
    model = genai.Model(config)

    def tokens(generator: Any, prompt: list[int]) -> Iterator[int]:
        generator.append_tokens(prompt)
        while True:
            generator.generate_next_token()
            yield int(generator.get_next_tokens()[0])

    def answer(job: Job) -> Result:
        # The cache is allocated here, outside the timing, and no larger than the run needs.
        parameters = genai.GeneratorParams(model)
        length = len(job.prompt) + job.count
        shortest = 0 if job.stop_ids else length
        parameters.set_search_options(do_sample=False, max_length=length, min_length=shortest)
        return _timed(tokens(genai.Generator(model, parameters), job.prompt), job)

    return answer


def _open_openvino(setup: Setup) -> Answerer:
    import openvino
    import openvino_genai

    properties: dict[str, Any] = {"INFERENCE_NUM_THREADS": setup.threads}
    if setup.guesses:
        properties["prompt_lookup"] = True
    pipeline = openvino_genai.LLMPipeline(setup.path, "CPU", **properties)

    def answer(job: Job) -> Result:
        config = openvino_genai.GenerationConfig(max_new_tokens=job.count, ignore_eos=not job.stop_ids)
        config.stop_token_ids = set(job.stop_ids)
        if setup.guesses:
            config.max_ngram_size = _MATCHED
            config.num_assistant_tokens = _GUESSED
        prompt = openvino.Tensor(np.array([job.prompt], np.int64))
        start = time.perf_counter()
        output = pipeline.generate(prompt, config)
        seconds = time.perf_counter() - start
        # Its own clock tells the time of the first token, since a callback for each token would slow it.
        prefill_seconds = output.perf_metrics.get_ttft().mean / 1e3
        return Result(output.tokens[0], prefill_seconds, seconds - prefill_seconds)

    return answer


def _print_llama_cpp_error(level: int, text: bytes, _: object) -> None:
    if level == _LLAMA_CPP_ERROR:
        print(text.decode(errors="replace"), end="", file=sys.stderr)


# llama.cpp holds a pointer to this, so it must live as long as the process.
_LLAMA_CPP_LOG = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_char_p, ctypes.c_void_p)(
    _print_llama_cpp_error
)


def import_llama_cpp(source: Path) -> Any:
    """The bindings of llama.cpp's C interface."""
    os.environ["LLAMA_CPP_LIB_PATH"] = str(source / "vendor" / "llama.cpp" / "build" / "bin")
    sys.path.append(str(source))
    import llama_cpp

    llama_cpp.llama_log_set(ctypes.cast(_LLAMA_CPP_LOG, llama_cpp.llama_log_callback), None)
    llama_cpp.llama_backend_init()
    return llama_cpp


class LlamaCpp:
    """Uses the C interface, since the Python class copies all logits while it guesses."""

    def __init__(self, setup: Setup) -> None:
        self._guesses = setup.guesses
        self._llama = llama = import_llama_cpp(Path(setup.llama_cpp))
        model = llama.llama_model_load_from_file(setup.path.encode(), llama.llama_model_default_params())
        if not model:
            raise RuntimeError(f"llama.cpp could not open {setup.path}")
        settings = llama.llama_context_default_params()
        settings.n_ctx = _LLAMA_CPP_CONTEXT
        settings.n_threads = setup.threads
        settings.n_threads_batch = setup.threads
        settings.flash_attn_type = llama.LLAMA_FLASH_ATTN_TYPE_ENABLED
        settings.swa_full = False
        self._context = llama.llama_init_from_model(model, settings)
        self._memory = llama.llama_get_memory(self._context)
        self._vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))

    def __call__(self, job: Job) -> Result:
        self._llama.llama_memory_clear(self._memory, True)
        return _timed(self._tokens(job.prompt), job)

    def logits(self, tokens: list[int]) -> Any:
        """[tokens, vocabulary], for at most one batch of tokens."""
        self._llama.llama_memory_clear(self._memory, True)
        self._run(tokens, all_logits=True)
        rows = self._llama.llama_get_logits(self._context)
        return np.ctypeslib.as_array(rows, (len(tokens), self._vocabulary)).copy()

    def _tokens(self, prompt: list[int]) -> Iterator[int]:
        for first in range(0, len(prompt), _LLAMA_CPP_BATCH):
            self._run(prompt[first : first + _LLAMA_CPP_BATCH], all_logits=False)
        text = [*prompt, self._pick(-1)]
        yield text[-1]
        while True:
            guesses = _look_up(text) if self._guesses else []
            self._run([text[-1], *guesses], all_logits=True)
            for row, guess in enumerate([*guesses, None]):
                text.append(self._pick(row))
                yield text[-1]
                if text[-1] != guess:
                    break
            if guesses:
                self._llama.llama_memory_seq_rm(self._memory, 0, len(text) - 1, -1)

    def _run(self, tokens: list[int], all_logits: bool) -> None:
        ids = (ctypes.c_int32 * len(tokens))(*tokens)
        wanted = (ctypes.c_int8 * len(tokens))(*[1] * len(tokens))
        batch = self._llama.llama_batch_get_one(ids, len(tokens))
        if all_logits:
            batch.logits = wanted
        if status := self._llama.llama_decode(self._context, batch):
            raise RuntimeError(f"llama_decode returned {status}")

    def _pick(self, row: int) -> int:
        logits = self._llama.llama_get_logits_ith(self._context, row)
        return int(np.ctypeslib.as_array(logits, (self._vocabulary,)).argmax())


def _look_up(text: list[int]) -> list[int]:
    """What followed the latest copy of the text's end. That is the rule of llama.cpp's ngram-simple."""
    ending = text[-_MATCHED:]
    for end in range(len(text) - 1, _MATCHED - 1, -1):
        if text[end - 1] == ending[-1] and text[end - _MATCHED : end] == ending:
            return text[end : end + _GUESSED]
    return []


RUNTIMES: dict[str, Callable[[Setup], Answerer]] = {
    "catlass_ep": _open_catlass,
    "genai": _open_genai,
    "genai on catlass_ep": _open_genai,
    "llama.cpp": LlamaCpp,
    "OpenVINO": _open_openvino,
}


def wait_until_idle() -> None:
    """Returns once this process's threads have stopped spinning, so that they take no core from the next."""
    deadline = time.perf_counter() + 10
    while time.perf_counter() < deadline:
        before = time.process_time()
        time.sleep(0.02)
        if time.process_time() - before < 0.001:
            return
    raise RuntimeError("the engine's threads still spin 10 s after its turn")


def main(setup: Setup) -> None:
    # An engine may print, so its output goes to stderr, and the results get the real stdout.
    results = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    answer = RUNTIMES[setup.runtime](setup)
    for line in sys.stdin:
        result = answer(Job(**json.loads(line)))
        wait_until_idle()
        print(json.dumps(asdict(result)), file=results, flush=True)


if __name__ == "__main__":
    main(Setup(**json.loads(sys.argv[1])))
