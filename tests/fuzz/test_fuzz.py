"""A few trials of each fuzzer; or, with CATLASS_FUZZ_SECONDS, that long in all from CATLASS_FUZZ_SEED on."""

import faulthandler
import itertools
import os
import sys
import time
from collections import Counter

import numpy as np
import pytest
from families import FAMILIES, tiny_model
from seeing_models import SEEING

from fuzz import files, graphs, images, layers, server

SECONDS, FIRST_SEED = (int(os.environ.get(f"CATLASS_FUZZ_{name}", "0")) for name in ("SECONDS", "SEED"))
# Each with its number of quick trials, and its share of the seconds.
FUZZERS = {
    "graphs": (graphs.trial, 600, 0.28),
    "layers": (layers.trial, 100, 0.08),
    "options": (files.options_trial, 200, 0.04),
    "tuning": (files.tuning_trial, 200, 0.04),
    "exports": (files.export_trial, 100, 0.12),
    "checkpoints": (files.checkpoint_trial, 60, 0.12),
    "gguf": (files.gguf_trial, 12, 0.1),
    "requests": (server.trial, 300, 0.1),
    "images": (images.trial, 150, 0.05),
    "vision parts": (images.checkpoint_trial, 30, 0.07),
}
STUCK_SECONDS = 60


@pytest.fixture(scope="module")
def folders(tiny_checkpoint, tiny_export, paged_export, reasoning_export, tmp_path_factory):
    found = {"checkpoint": tiny_checkpoint, "export": tiny_export, "paged": paged_export}
    for family in FAMILIES if SECONDS else ():
        found[f"checkpoint {family}"] = tmp_path_factory.mktemp("family")
        tiny_model(family).save_pretrained(found[f"checkpoint {family}"])
    for family in SEEING if SECONDS else ["ministral3"]:
        found[f"seeing {family}"] = SEEING[family]().save(tmp_path_factory.mktemp("seeing"))
    return found | {"reasoning": reasoning_export, "scratch": tmp_path_factory.mktemp("fuzz")}


@pytest.mark.parametrize("name", FUZZERS)
def test_every_trial_ends_in_a_result_or_an_error(name, folders):
    (trial, count, share), outcomes, start = FUZZERS[name], Counter(), time.monotonic()
    for seed in itertools.count(FIRST_SEED):
        if time.monotonic() - start > share * SECONDS if SECONDS else outcomes.total() == count:
            break
        # After a crash, this file is all that tells which trial it was.
        (folders["scratch"] / "last-trial").write_text(f"{name} {seed}\n")
        faulthandler.dump_traceback_later(STUCK_SECONDS, exit=True, file=sys.__stderr__)
        try:
            outcomes[trial(np.random.default_rng(seed), folders)] += 1
        except BaseException as error:
            error.add_note(f"CATLASS_FUZZ_SEED={seed}")
            raise
        finally:
            faulthandler.cancel_dump_traceback_later()
    print(name, dict(outcomes))
    assert outcomes["ran"] and outcomes["refused"]
