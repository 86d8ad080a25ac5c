"""The inputs on which nodes are compared. Kernels take other paths for other shapes, so there are several."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnxruntime as ort

from catlass_ep._engine.runners import Runner
from catlass_ep._model.folder import has_our_ops
from catlass_ep._model.graph_names import CACHE_BRANCH
from catlass_ep._tools.compare.batches import Batch
from catlass_ep._tools.feeds import Feeds, generate_feeds

# Primes, so that no tile divides them.
_CHUNK = 13
_BATCH = (19, 5, 11)
_GENERATED_SHAPES = ((3, 37), (1, 1))


class Case(NamedTuple):
    title: str
    feeds: Feeds


def decoder_cases(runner: Runner, window: Sequence[int]) -> list[Case]:
    """What real runs give a decoder. The first case is small, and the last is the prefill of the window."""
    folder = runner.folder
    text = itertools.cycle(window)

    def take(count: int) -> list[int]:
        return list(itertools.islice(text, count))

    cases = []
    room = min(len(window) + _CHUNK + 1, folder.context)
    chunk = runner.chunk(1, min(_CHUNK, room // 3))
    single = Batch(runner, 1, room)
    if runner.states and chunk:
        single.append([take(cached := room - chunk - 1)])
        cases += [
            Case(f"{chunk} tokens after {cached} in the cache", single.append([take(chunk)])[0]),
            Case(f"a decode step after {room - 1} tokens", single.append([take(1)])[0]),
        ]
    # Other tools' graphs leave open what padding gives.
    lengths = _BATCH if has_our_ops(folder.model) else _BATCH[:1] * len(_BATCH)
    rows = [take(max(min(length, folder.context - 1), 1)) for length in lengths]
    if all(not isinstance(v.shape[0], int) for v in runner.session.get_inputs() if v.name == folder.ids_name):
        batch = Batch(runner, len(rows), len(rows[0]) + 1)
        cases.append(Case(f"a batch of {len(rows)} prompts", batch.append(rows)[0]))
        if runner.states:
            cases.append(
                Case(f"a decode step of {len(rows)} sequences", batch.append([take(1) for _ in rows])[0])
            )
    prefill = Batch(runner, 1, len(window)).append([window])[0]
    return [*cases, Case(f"a prompt of {len(window)} tokens", prefill)]


def further_cases(session: ort.InferenceSession, first: Feeds) -> list[Case]:
    """Generated inputs in other dynamic sizes than ``first`` has."""
    cases = []
    seen = [[x.shape for x in first.values()]]
    for batch, length in _GENERATED_SHAPES:
        feeds = generate_feeds(session, {}, batch, length)
        if (shapes := [x.shape for x in feeds.values()]) not in seen:
            seen.append(shapes)
            cases.append(Case(f"a batch of {batch} with other sizes of {length}", feeds))
    return cases


def cached_step(case: Case, outputs: Mapping[str, Any]) -> Case | None:
    """For a merged decoder by optimum: one more token over the cache that ``case`` has filled.

    That takes the model's other branch. ``outputs`` are the results of ``case``.
    """
    if CACHE_BRANCH not in case.feeds or case.feeds[CACHE_BRANCH].any():
        return None
    feeds = case.feeds | {CACHE_BRANCH: ~case.feeds[CACHE_BRANCH]}
    for name in case.feeds:
        if (present := name.replace("past_key_values", "present")) != name and present in outputs:
            feeds[name] = outputs[present]
        elif name in ("input_ids", "decoder_input_ids", "inputs_embeds"):
            feeds[name] = feeds[name][:, -1:]
        elif name in ("position_ids", "cache_position"):
            feeds[name] = feeds[name][..., -1:] + 1
        elif name in ("attention_mask", "decoder_attention_mask"):
            feeds[name] = np.pad(feeds[name], [(0, 0), (0, 1)], constant_values=1)
    return Case(f"a decode step after {case.title}", feeds)
