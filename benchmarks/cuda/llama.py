"""Llama-3-8B's shapes with seeded random weights: our export at 4 bits, and PyTorch in bf16."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from rivals import Run, torch_run
from torch.nn import functional
from transformers import LlamaConfig

from catlass_ep._base.arrays import Array
from catlass_ep.custom_ops._formats.format import BLOCK_SIZE
from catlass_ep.custom_ops._formats.integers import Integers
from catlass_ep.custom_ops._formats.weight import Weight
from catlass_ep.export._checkpoint.base import Checkpoint
from catlass_ep.export._llm import _Source
from catlass_ep.export._output.store import ModelStore
from catlass_ep.export._quantize.passes import quantize_weights
from catlass_ep.export._quantize.schemes import Scheme

VOCABULARY, HIDDEN, INNER, LAYERS, HEADS, KV_HEADS, HEAD = 128256, 4096, 14336, 32, 32, 8, 128


def random_codes(rng: np.random.Generator, n: int, k: int) -> Weight:
    """As rounding normal weights with a deviation of about 0.01 would give, in size."""
    codes = rng.bit_generator.random_raw(n * k // 16).view(np.uint8).reshape(n, k // BLOCK_SIZE, -1)
    scales = (rng.standard_normal(4096) / 500).astype(np.float16)
    return Weight(codes, np.resize(scales, codes.shape[:2]))


class _Shapes(Checkpoint):
    """Only the norms are ever read."""

    def __init__(self) -> None:
        super().__init__()
        self.name, self.generation_config = "Llama-3-8B's shapes", {}
        self.config = LlamaConfig(
            vocab_size=VOCABULARY,
            hidden_size=HIDDEN,
            intermediate_size=INNER,
            num_hidden_layers=LAYERS,
            num_attention_heads=HEADS,
            num_key_value_heads=KV_HEADS,
            max_position_embeddings=8192,
        ).to_dict()
        shapes = {
            "model.embed_tokens": [VOCABULARY, HIDDEN],
            "lm_head": [VOCABULARY, HIDDEN],
            "model.norm": [HIDDEN],
        }
        for layer in (f"model.layers.{index}" for index in range(LAYERS)):
            shapes |= {
                f"{layer}.self_attn.{x}_proj": [KV_HEADS * HEAD if x in "kv" else HIDDEN, HIDDEN]
                for x in "qkvo"
            }
            shapes |= {f"{layer}.mlp.{x}_proj": [INNER, HIDDEN] for x in ("gate", "up")}
            shapes |= {f"{layer}.mlp.down_proj": [HIDDEN, INNER]}
            shapes |= {f"{layer}.{x}_layernorm": [HIDDEN] for x in ("input", "post_attention")}
        self._shapes = {f"{name}.weight": shape for name, shape in shapes.items()}

    def tensor_names(self) -> dict[str, list[int]]:
        return self._shapes

    def tokenizer(self) -> None:
        return None

    def has_copy(self, file: str, content: bytes) -> bool:
        return False

    def load(self, name: str) -> Array:
        return np.ones(self._shapes[name], np.float32)

    def _type_and_shape(self, name: str) -> tuple[str, list[int]]:
        return "float32", self._shapes[name]


def export(folder: Path) -> Path:
    """The exporter's own graph."""
    source, rng = _Source(_Shapes(), "fp16"), np.random.default_rng(0)

    def prepared(weight: ir.Value) -> Weight:
        assert weight.shape is not None
        return random_codes(rng, *weight.shape.numpy())

    source.write_config(folder)
    with ModelStore(folder / "model.onnx") as store:
        model = source.build(store, False, "fp32")
        quantize_weights(model, store, Scheme(Integers(4), "fp32"), prepared)
        store.save(model)
    return folder


def torch_step(context: int) -> Run:
    """One greedy step with joined projections, at a fixed position."""

    def normal(*shape: int) -> torch.Tensor:
        return torch.empty(shape, dtype=torch.bfloat16, device="cuda").normal_(0, 0.01)

    sizes = [((HEADS + 2 * KV_HEADS) * HEAD, HIDDEN), (HIDDEN, HIDDEN), (2 * INNER, HIDDEN), (HIDDEN, INNER)]
    layers = [[normal(*size) for size in [*sizes, (2, 1, KV_HEADS, context, HEAD)]] for _ in range(LAYERS)]
    table, head, gains = normal(VOCABULARY, HIDDEN), normal(VOCABULARY, HIDDEN), normal(HIDDEN) + 1
    cos, sin = normal(2, HEAD)
    token = torch.zeros(1, dtype=torch.int64, device="cuda")

    def step() -> Any:
        x = table[token]
        for qkv, out, gate_up, down, cache in layers:
            heads = functional.linear(functional.rms_norm(x, [HIDDEN], gains), qkv).view(1, -1, 1, HEAD)
            qk = heads[:, :-KV_HEADS]
            qk = torch.addcmul(qk * cos, qk.roll(HEAD // 2, -1), sin)
            cache[0, :, :, -1:], cache[1, :, :, -1:] = qk[:, HEADS:], heads[:, -KV_HEADS:]
            attended = functional.scaled_dot_product_attention(
                qk[:, :HEADS], cache[0], cache[1], enable_gqa=True
            )
            x = x.addmm_(attended.view(1, HIDDEN), out.T)
            gate, up = functional.linear(functional.rms_norm(x, [HIDDEN], gains), gate_up).chunk(2, -1)
            x = x.addmm_(functional.silu(gate) * up, down.T)
        return token.copy_(functional.linear(functional.rms_norm(x, [HIDDEN], gains), head).argmax(-1))

    return torch_run(step)
