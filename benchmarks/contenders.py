"""Each runtime as a function from a prompt and a count to greedy tokens.

Run as a program, it prints one runtime's seconds from loading to the first token, and its peak memory.
"""

import functools
import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np

Stream = Callable[[list[int], int], Iterator[int]]

_LLAMA_CPP_CONTEXT = 4352
_FIRST_PROMPT = list(range(1000, 1016))


def catlass_stream(folder: Path, threads: int, isa: str = "auto", draft: Path | None = None) -> Stream:
    """It guesses only with a draft. A random prompt's answer loops, which would flatter look-up."""
    import catlass_ep

    llm = catlass_ep.LLM(folder, {"isa": isa}, threads, draft=draft)
    return lambda prompt, count: llm.stream(prompt, count, ignore_eos=True, speculate=bool(draft))


@functools.cache
def _register_with_genai() -> None:
    import onnxruntime_genai as genai

    import catlass_ep

    genai.register_execution_provider_library(catlass_ep.get_ep_name(), catlass_ep.get_library_path())


def genai_stream(folder: Path, threads: int, our_isa: str | None = None) -> Stream:
    """On the CPU provider, or with ``our_isa`` on ours."""
    import onnxruntime_genai as genai

    config = genai.Config(str(folder))
    if our_isa is not None:
        import catlass_ep

        _register_with_genai()
        config.clear_providers()
        config.append_provider(catlass_ep.get_ep_name())
        for key, value in {"isa": our_isa, "threads": str(threads)}.items():
            config.set_provider_option(catlass_ep.get_ep_name(), key, value)
    config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": threads}}}}))
    model = genai.Model(config)

    def tokens(generator: Any, prompt: list[int], count: int) -> Iterator[int]:
        generator.append_tokens(prompt)
        for _ in range(count):
            generator.generate_next_token()
            yield int(generator.get_next_tokens()[0])

    def stream(prompt: list[int], count: int) -> Iterator[int]:
        # The cache is allocated here, outside the timing, and no larger than the run needs.
        parameters = genai.GeneratorParams(model)
        length = len(prompt) + count
        parameters.set_search_options(do_sample=False, max_length=length, min_length=length)
        return tokens(genai.Generator(model, parameters), prompt, count)

    return stream


def llama_cpp_stream(source: Path, model: Path, threads: int) -> Stream:
    os.environ["LLAMA_CPP_LIB_PATH"] = str(source / "vendor" / "llama.cpp" / "build" / "bin")
    sys.path.append(str(source))
    import llama_cpp

    settings = {"n_threads": threads, "n_threads_batch": threads, "flash_attn": True, "verbose": False}
    llm = llama_cpp.Llama(str(model), n_ctx=_LLAMA_CPP_CONTEXT, **settings)

    def stream(prompt: list[int], count: int) -> Iterator[int]:
        llm.reset()
        for _ in range(count):
            llm.eval(prompt)
            prompt = [
                int(
                    np.ctypeslib.as_array(
                        llama_cpp.llama_get_logits_ith(llm.ctx, -1), (llm.n_vocab(),)
                    ).argmax()
                )
            ]
            yield prompt[0]

    return stream


def _start_up(runtime: str, folder: str, threads: str) -> None:
    __import__(runtime)
    start = time.perf_counter()
    opened = (catlass_stream if runtime == "catlass_ep" else genai_stream)(Path(folder), int(threads))
    next(tokens := opened(_FIRST_PROMPT, 4))
    seconds = time.perf_counter() - start
    # Decoding may take more memory.
    list(tokens)
    # Unlike getrusage, this does not inherit the parent's peak.
    peak = next(
        line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM")
    )
    print(json.dumps([seconds, int(peak.split()[1]) * 1024 / 1e6]))


if __name__ == "__main__":
    _start_up(*sys.argv[1:])
