"""Runs jobs at a usual size and at ten times that, and sets their time and memory beside what they need.

Exits with 1 if either grows half again as fast as the need. Memory is the peak that the job adds.
"""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
import prepare
from safetensors.numpy import save_file

import catlass_ep
from catlass_ep._cli.shared import print_table
from catlass_ep.export._checkpoint.opening import open_checkpoint

SLACK = 1.5
WIDTH = 256
# Of SmolLM2-360M: a token's multiply-adds in its matmuls, and for each pair of tokens in attention. The
# second are in fp32, which has a quarter of int8's peak.
FOR_TOKEN, FOR_PAIR = 315e6, 4 * 32 * 15 * 2 * 64


def prompt_job(tokens: int, _: Path) -> Callable[[], object]:
    llm = catlass_ep.LLM(prepare.our_export(prepare.SMOLLM, prepare.WORK, "w4a8"))
    return lambda: list(llm.stream([1000] * tokens, 1))


def batch_job(prompts: int, _: Path) -> Callable[[], object]:
    llm = catlass_ep.LLM(
        prepare.our_export(prepare.SMOLLM, prepare.WORK, "w4a8"), batch_size=prompts, prefix_mb=0
    )
    llm.generate("a", 1)
    return lambda: llm.generate(
        [f"Count from {n} on:" for n in range(prompts)], 8, chat_template=False, ignore_eos=True
    )


def queue_job(prompts: int, _: Path) -> Callable[[], object]:
    """Far more prompts than a batch holds, on a model so small that the scheduler's share shows."""
    llm = catlass_ep.LLM(Path(__file__).parents[1] / "tests" / "fixtures" / "export_v3_paged")
    return lambda: llm.generate([f"{n}" for n in range(prompts)], 4, chat_template=False, ignore_eos=True)


def layers_job(layers: int, scratch: Path) -> Callable[[], object]:
    """Exports, loads and decodes."""
    shapes: dict[str, tuple[int, ...]] = {"model.embed_tokens": (WIDTH, WIDTH), "model.norm": (WIDTH,)}
    for layer in (f"model.layers.{index}" for index in range(layers)):
        shapes |= {f"{layer}.{name}_layernorm": (WIDTH,) for name in ("input", "post_attention")}
        shapes |= {f"{layer}.self_attn.{name}_proj": (WIDTH, WIDTH) for name in "qkvo"}
        shapes |= {f"{layer}.mlp.{name}_proj": (WIDTH, WIDTH) for name in ("gate", "up", "down")}
    random = np.random.default_rng(0)
    tensors = {
        f"{name}.weight": random.normal(0, 0.02, shape).astype(np.float16) for name, shape in shapes.items()
    }
    save_file(tensors, scratch / "model.safetensors")
    config = dict.fromkeys(("vocab_size", "hidden_size", "intermediate_size"), WIDTH)
    config |= {"num_hidden_layers": layers, "num_attention_heads": 4, "tie_word_embeddings": True}
    (scratch / "config.json").write_text(json.dumps({**config, "model_type": "llama"}))
    export = catlass_ep.export.export_llm
    open_checkpoint(scratch)  # the first imports transformers
    return lambda: list(
        catlass_ep.LLM(export(scratch, scratch / "out", method="rtn")).stream([1], 16, True, speculate=False)
    )


def nodes_job(nodes: int, scratch: Path) -> Callable[[], object]:
    """Opens a chain of products as quantize_dynamic writes them, which takes five nodes for each."""
    make, graph = onnx.helper.make_node, onnx.GraphProto(name="chain")
    random = np.random.default_rng(0)
    for i in range(nodes // 5):
        graph.node.extend(
            [
                make("DynamicQuantizeLinear", [f"x{i}"], [f"codes{i}", f"scale{i}", f"zero{i}"]),
                make("MatMulInteger", [f"codes{i}", f"w{i}", f"zero{i}"], [f"whole{i}"]),
                make("Cast", [f"whole{i}"], [f"floats{i}"], to=onnx.TensorProto.FLOAT),
                make("Mul", [f"scale{i}", f"s{i}"], [f"scales{i}"]),
                make("Mul", [f"floats{i}", f"scales{i}"], [f"x{i + 1}"]),
            ]
        )
        constants = {f"w{i}": random.integers(-9, 9, (64, 64), np.int8), f"s{i}": np.array(0.1, np.float32)}
        graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in constants.items())
    for values, name in [(graph.input, "x0"), (graph.output, f"x{nodes // 5}")]:
        values.append(onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1, 64]))
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 21)], ir_version=11)
    onnx.save(model, scratch / "model.onnx")
    return lambda: catlass_ep.create_session(scratch / "model.onnx")


# Each with its usual size, and the work that a size needs.
JOBS: dict[str, tuple[Callable[[int, Path], Callable[[], object]], int, Callable[[int], float]]] = {
    "prompt tokens": (prompt_job, 512, lambda n: n * FOR_TOKEN + n * n / 2 * FOR_PAIR),
    "prompts at once": (batch_job, 16, float),
    "prompts in a list": (queue_job, 2000, float),
    "layers": (layers_job, 32, float),
    "nodes": (nodes_job, 500, float),
}


def megabytes(field: str) -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024 / 1e6


def measure(name: str, size: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        job = JOBS[name][0](int(size), Path(scratch))
        Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
        before, start = megabytes("VmRSS"), time.perf_counter()
        job()
        print(json.dumps([time.perf_counter() - start, megabytes("VmHWM") - before]))


def main() -> int:
    rows, met = [], True
    for name, (_, usual, work) in JOBS.items():
        (seconds, memory), (more_seconds, more_memory) = (
            json.loads(subprocess.check_output([sys.executable, __file__, name, str(size)]))
            for size in (usual, 10 * usual)
        )
        need = work(10 * usual) / work(usual)
        met &= more_seconds / seconds <= SLACK * need and more_memory / memory <= SLACK * 10
        rows.append(
            [
                f"{usual} to {10 * usual} {name}",
                f"{seconds:.2f} to {more_seconds:.2f}",
                f"{more_seconds / seconds:.1f} for {need:.1f}",
                f"{memory:.0f} to {more_memory:.0f}",
                f"{more_memory / memory:.1f} for 10",
            ]
        )
    print_table(["job", "seconds", "growth for need", "MB", "growth for need"], rows)
    return int(not met)


if __name__ == "__main__":
    if sys.argv[1:]:
        measure(*sys.argv[1:])
    else:
        sys.exit(main())
