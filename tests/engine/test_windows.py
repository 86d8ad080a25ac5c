"""A sliding window frees the cache that it has left behind."""

import subprocess
import sys

import numpy as np
import pytest
from families import tiny_model
from models import answered, in_order_of_ending

from catlass_ep import LLM
from catlass_ep._engine.params import SamplingParams
from catlass_ep._engine.states import window
from catlass_ep.export import export_llm

TOKENS = np.random.default_rng(0).integers(0, 256, 1500).tolist()
PEAK = """
import sys, catlass_ep
llm = catlass_ep.LLM(sys.argv[1])
for length in (4000, 32000):
    list(llm.stream([length % 255] * length, 2))
    print(next(line.split()[1] for line in open("/proc/self/status") if "VmHWM" in line))
"""


@pytest.mark.memory
@pytest.mark.parametrize(("family", "paged"), [("mistral", False), ("mistral", True), ("granite4", False)])
def test_32000_tokens_take_the_memory_of_4000(family, paged, tmp_path):
    """Kept whole, the cache of the longer text would take 170 MB more."""
    own = {"head_dim": 256} if family == "mistral" else {"layer_types": ["mamba"] * 3}
    model = tiny_model(family, max_position_embeddings=32768, **own)
    folder = export_llm(model, tmp_path, method="rtn", paged=paged)
    short, long = (
        int(kb) / 1e3
        for kb in subprocess.check_output([sys.executable, "-c", PEAK, folder / "model.onnx"]).split()
    )
    print(f"peak: {short:.1f} MB at 4,000 tokens, and {long:.1f} MB at 32,000")
    assert long - short < 5


@pytest.mark.parametrize("paged", [False, True])
def test_no_request_reads_what_was_freed(paged, tmp_path, monkeypatch):
    monkeypatch.setattr(window, "_SPARE_TOKENS", 0)
    model = tiny_model("gemma3", max_position_embeddings=2000)
    engine = LLM(export_llm(model, tmp_path, "none", paged=paged) / "model.onnx")._engine
    prompts = [TOKENS[:1400], [*TOKENS[:1400], 1, 2], [*TOKENS[:1390], 3], [*TOKENS[:400], 4], TOKENS[:1200]]
    params = SamplingParams(6, True)
    expected = [answered(engine, prompt, params, owner=None).tokens for prompt in prompts]
    turns = [answered(engine, ids, params, history_length=min(len(ids) - 1, 1390)) for ids in prompts]
    assert [turn.tokens for turn in turns] == expected
    assert [turn.reused for turn in turns] == [0, 1400, 1390, 0, 400]
    together = [engine.request(prompt, params) for prompt in prompts]
    in_order_of_ending(engine, together)
    assert [request.tokens for request in together] == expected
