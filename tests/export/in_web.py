"""A portable export in onnxruntime-web's WebAssembly. `make test-web` runs this, since it needs Node.js."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from test_portable import TOKENS, stock_llama, stock_shaped

from catlass_ep import LLM
from catlass_ep.export import export_llm

PACKAGES = Path(__file__).parents[2] / "build" / "web"
# Gives the logits after a prompt of 20 tokens, and then after each further token.
PROGRAM = """
const ort = require("onnxruntime-web");
const [folder, text] = process.argv.slice(1);
const tokens = JSON.parse(text);
const read = (name) => require("fs").readFileSync(`${folder}/${name}`);
const row = (numbers) => new ort.Tensor("int64", BigInt64Array.from(numbers, BigInt), [1, numbers.length]);
const decoder = JSON.parse(read("genai_config.json")).model.decoder;
const noTokens = [1, decoder.num_key_value_heads, 0, decoder.head_size];

async function main() {
  ort.env.wasm.numThreads = 1;
  const externalData = [{path: "model.onnx.data", data: read("model.onnx.data")}];
  const session = await ort.InferenceSession.create(read("model.onnx"), {externalData});
  const pasts = session.inputNames.filter((name) => name.startsWith("past_key_values"));
  const feeds = Object.fromEntries(pasts.map((name) => [name, new ort.Tensor("float32", [], noTokens)]));
  const logits = [];
  for (let start = 0, end = 20; end <= tokens.length; start = end++) {
    feeds.input_ids = row(tokens.slice(start, end));
    feeds.attention_mask = row(Array(end).fill(1));
    const outputs = await session.run(feeds);
    for (const name of pasts) feeds[name] = outputs[name.replace("past_key_values", "present")];
    logits.push(Array.from(outputs.logits.data));
  }
  console.log(JSON.stringify(logits));
}
main();
"""


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_the_logits_are_ours(family, tmp_path):
    folder = export_llm(stock_llama() if family == "llama" else stock_shaped(family), tmp_path, portable=True)
    command = ["node", "-e", PROGRAM, folder, json.dumps(TOKENS[:30])]
    found = np.array(json.loads(subprocess.check_output(command, cwd=PACKAGES)))
    # WebAssembly leaves the activations in fp32.
    expected = LLM(folder, {"compute": "fp32"}).logits(TOKENS[:30])[19:]
    assert_allclose(found, expected, rtol=0, atol=1e-3)
