"""Measures the accuracy and the speed of our default export of real encoders against sentence-transformers.

It needs `pip install sentence-transformers`. Exits with 1 if a target is missed.
"""

import argparse
import contextlib
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import openai
import prepare
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from servers import our_server
from turns import median_ratio, take_turns

import catlass_ep
from catlass_ep._base.arrays import Array
from catlass_ep._cli.shared import print_table
from catlass_ep._provider.machine import cpu_name

RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
MODELS = (
    "sentence-transformers/all-MiniLM-L6-v2",
    "intfloat/e5-small-v2",
    "sentence-transformers/all-mpnet-base-v2",
    "answerdotai/ModernBERT-base",
    RERANKER,
)
QUERY = "How does Python look up an attribute of a class?"
LEAST_COSINE = 0.999
LEAST_RATIO = 2.5
_SHORTEST_TURN_SECONDS = 0.05

Run = Callable[[list[str]], Array]


class Contenders(NamedTuple):
    """Each gives a vector for each text, or the text's score for the query."""

    library: Run
    encoder: Run
    server: Run


def passages(count: int) -> list[str]:
    """Paragraphs of 30 to 120 words, spread over Python's reference manual."""
    paragraphs = [" ".join(part.split()) for text in topics.values() for part in text.split("\n\n")]
    fitting = [text for text in dict.fromkeys(paragraphs) if 30 <= len(text.split()) <= 120]
    return fitting[:: len(fitting) // count][:count]


@contextlib.contextmanager
def contenders_for(model: str, work: Path, threads: int) -> Iterator[Contenders]:
    checkpoint = str(prepare.checkpoint(model, work))
    encoder = catlass_ep.Encoder(model, threads=threads)
    with our_server(encoder._runner.folder, threads, "--truncate") as url:
        client = openai.OpenAI(base_url=url, api_key="none")
        if model == RERANKER:
            yield _rerankers(CrossEncoder(checkpoint), encoder, client)
        else:
            yield _embedders(SentenceTransformer(checkpoint), encoder, client)


def _embedders(
    library: SentenceTransformer, encoder: catlass_ep.Encoder, client: openai.OpenAI
) -> Contenders:
    def served(texts: list[str]) -> Array:
        return np.array([entry.embedding for entry in client.embeddings.create(model="", input=texts).data])

    return Contenders(library.encode, partial(encoder.embed, truncate=True), served)


def _rerankers(library: CrossEncoder, encoder: catlass_ep.Encoder, client: openai.OpenAI) -> Contenders:
    def predicted(texts: list[str]) -> Array:
        return np.asarray(library.predict([(QUERY, text) for text in texts]))

    def reranked(texts: list[str]) -> Array:
        return np.array([entry.score for entry in sorted(encoder.rerank(QUERY, texts, truncate=True))])

    def served(texts: list[str]) -> Array:
        results = client.post("/rerank", body={"query": QUERY, "documents": texts}, cast_to=dict)["results"]
        return np.array([score for _, score in sorted((x["index"], x["relevance_score"]) for x in results)])

    return Contenders(predicted, reranked, served)


def accuracy(contenders: Contenders, texts: list[str]) -> tuple[str, bool]:
    """In words, and whether it meets the target."""
    expected, found, served = (run(texts) for run in contenders)
    assert np.array_equal(found, served)
    if found.ndim == 1:
        error = np.abs(found - expected).max()
        spread = np.ptp(expected)
        return f"scores within {error:.3f}, of a range of {spread:.1f}", bool(error < spread / 100)
    lengths = np.linalg.norm(found, axis=1) * np.linalg.norm(expected, axis=1)
    cosines = np.vecdot(found, expected) / lengths
    return f"cosine {cosines.mean():.5f}, at least {cosines.min():.5f}", bool(cosines.min() > LEAST_COSINE)


def _seconds_of_a_call(run: Run, texts: list[str]) -> float:
    start = time.perf_counter()
    calls = 0
    while (seconds := time.perf_counter() - start) < _SHORTEST_TURN_SECONDS:
        run(texts)
        calls += 1
    return seconds / calls


def speed(contenders: Contenders, texts: list[str], turns: int) -> tuple[list[str], bool]:
    """Each one's milliseconds and our two ratios, and whether Encoder meets the target."""
    seconds = take_turns([partial(_seconds_of_a_call, run, texts) for run in contenders], turns)
    ratios = [median_ratio(seconds[0], ours) for ours in seconds[1:]]
    cells = [f"{1e3 * statistics.median(times):.1f}" for times in seconds]
    return [*cells, *(f"{ratio:.2f}" for ratio in ratios)], ratios[0] >= LEAST_RATIO


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--work", type=Path, default=prepare.WORK)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--turns", type=int, default=7, help="0 measures only the accuracy")
    parser.add_argument("--passages", type=int, default=100, help="for the accuracy")
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    cases = {"one query": [QUERY], "16 passages": passages(16)} if arguments.turns else {}
    table = []
    misses = []
    for model in arguments.models:
        with contenders_for(model, arguments.work, arguments.threads) as contenders:
            words, is_accurate = accuracy(contenders, [QUERY, *passages(arguments.passages)])
            print(f"{model}: {words}", flush=True)
            misses += [] if is_accurate else [f"the accuracy of {model}"]
            for case, texts in cases.items():
                cells, is_fast = speed(contenders, texts, arguments.turns)
                table.append([Path(model).name, case, *cells])
                misses += [] if is_fast else [f"the speed of {model} on {case}"]
    print(f"\n{cpu_name()}; {arguments.threads} threads\n")
    print_table(["model", "case", "library ms", "Encoder ms", "server ms", "ratio", "served ratio"], table)
    for miss in misses:
        print(f"MISSED: {miss}")
    return int(bool(misses))


if __name__ == "__main__":
    sys.exit(main())
