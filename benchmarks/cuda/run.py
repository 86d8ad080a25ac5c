"""The GPU's speed targets, beside PyTorch's CUDA build. Give the names of some parts to run only those."""

import statistics
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import llama
import numpy as np
import torch
from ml_dtypes import float8_e4m3fn
from rivals import Run, our_run, seconds_in_turns, torch_run
from torch.nn.attention import SDPBackend, sdpa_kernel

import catlass_ep
from catlass_ep import custom_ops as ops
from catlass_ep._base.arrays import Array
from catlass_ep._provider.plugin import describe_gpu
from catlass_ep._tools.timing import TimedTokens, random_prompt

N, K = 14336, 4096
HEADS, KV_HEADS, HEAD = 32, 8, 128
# Of each weight: 264 MB at 4 bits, against an L2 cache of 50.
COPIES = 8

rng = np.random.default_rng(0)


class Row(NamedTuple):
    name: str
    ours: float
    peer: str
    theirs: float
    target: float


def normal(*shape: int, dtype: Any = np.float32, deviation: float = 1) -> Array:
    """Repeats itself after some million elements, which is quick and no easier on the GPU."""
    return np.resize((rng.standard_normal(1_000_003, np.float32) * deviation).astype(dtype), shape)


def on_torch(array: Array) -> torch.Tensor:
    if array.dtype == float8_e4m3fn:
        return torch.from_numpy(array.view(np.uint8)).cuda().view(torch.float8_e4m3fn)
    return torch.from_numpy(array).cuda()


def cycling(function: Callable[..., Any], operands: list[Any], rounds: int) -> Run:
    return torch_run(lambda: [function(own) for own in operands * rounds])


def torch_int4(x: torch.Tensor, group: int, rounds: int) -> Run:
    def weight() -> tuple[torch.Tensor, int, torch.Tensor]:
        codes = torch.randint(256, (N, K // 2), dtype=torch.uint8, device="cuda")
        return torch._convert_weight_to_int4pack(codes, 8), group, x.new_empty(K // group, N, 2).normal_()

    return cycling(lambda own: torch._weight_int4pack_mm(x, *own), [weight() for _ in range(COPIES)], rounds)


def w4a16() -> Iterator[Row]:
    rounds = 16
    packed = [llama.random_codes(rng, N, K) for _ in range(COPIES)]
    wide = [torch.randn(N, K, dtype=torch.bfloat16, device="cuda") for _ in range(COPIES)]
    for rows in (1, 2, 4, 8, 16):
        x = normal(rows, K)
        calls = [{"x": x, "weight": w.values, "scales": w.scales, "k": K, "compute": "fp32"} for w in packed]
        narrow = on_torch(x).bfloat16()
        runs = {
            "ours": our_run(ops.quant_linear, calls * rounds, ["weight", "scales"]),
            "bf16": cycling(lambda w, x=narrow: x @ w.T, wide, rounds),
            **{f"int4 in groups of {group}": torch_int4(narrow, group, rounds) for group in (32, 128)},
        }
        seconds = seconds_in_turns(runs, COPIES * rounds)
        ours = seconds.pop("ours")
        yield Row(f"W4A16, {rows} rows", ours, "bf16", seconds.pop("bf16"), 2.5)
        yield Row(f"W4A16, {rows} rows", ours, *min(seconds.items(), key=lambda item: item[1]), 1)


def eight_bits() -> Iterator[Row]:
    a_scale, b_scale = normal(4096, deviation=1e-3), normal(N, deviation=1e-3)
    by_row, by_column = on_torch(a_scale)[:, None], on_torch(b_scale)[None]
    peers: dict[Any, tuple[str, str, Callable[..., Any]]] = {
        np.int8: ("W8A8", "_int_mm", torch._int_mm),
        float8_e4m3fn: (
            "fp8",
            "_scaled_mm",
            lambda a, b: torch._scaled_mm(a, b, by_row, by_column, out_dtype=torch.bfloat16),
        ),
    }
    for dtype, (name, peer, function) in peers.items():
        a, *weights = (normal(lines, K, dtype=dtype, deviation=24) for lines in [4096] + [N] * 4)
        shared = {"a": a, "a_scale": a_scale, "b_scale": b_scale, "a_mode": "token", "b_mode": "channel"}
        calls = [shared | {"b": b, "trans_b": 1, "out_dtype": 16} for b in weights]
        runs = {
            "ours": our_run(ops.quant_matmul, calls * 3, ["b", "b_scale"]),
            peer: cycling(lambda b, a=on_torch(a), f=function: f(a, b.T), list(map(on_torch, weights)), 3),  # noqa: B008
        }
        seconds = seconds_in_turns(runs, 12)
        yield Row(f"{name}, 4096 rows", seconds["ours"], peer, seconds[peer], 0.9)


def paged_decode() -> Iterator[Row]:
    batch, tokens, page, layers = 16, 8192, 128, 16
    pages = batch * tokens // page
    pool = normal(pages, KV_HEADS, page, HEAD, dtype=np.float16)
    shared = {
        "qkv": normal(batch, (HEADS + 2 * KV_HEADS) * HEAD),
        "block_table": rng.permutation(pages).astype(np.int32).reshape(batch, -1),
        "q_lens": np.full(batch, 1),
        "kv_lens": np.full(batch, tokens),
        "frequencies": rng.random(HEAD // 2, np.float32),
        "num_heads": HEADS,
    }
    # Each view becomes a pool of its own.
    calls = [shared | {"past_key": pool.view(), "past_value": pool.view()} for _ in range(layers)]
    # A copy of one pool reads and writes as many bytes as attention reads.
    source, target = on_torch(pool).repeat(layers, 1, 1, 1), on_torch(pool).repeat(layers, 1, 1, 1)

    def copy() -> None:
        target.copy_(source)
        torch.cuda.synchronize()

    seconds = seconds_in_turns({"ours": our_run(ops.paged_attention, calls), "copy": copy}, layers)
    peer = f"a copy at {2 * pool.nbytes / seconds['copy'] / 1e12:.2f} TB/s"
    yield Row("paged decode, 16 x 8192", seconds["ours"], peer, seconds["copy"], 0.75)


def sdpa_runs(operands: list[Array], rounds: int) -> dict[str, Run]:
    q, k, v = map(on_torch, operands)

    def attend(_: None) -> torch.Tensor:
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)

    runs = {}
    for backend in (SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION):
        # Not every one takes these shapes.
        with sdpa_kernel(backend), suppress(RuntimeError):
            runs[backend.name] = cycling(attend, [None], rounds)
    return runs


def causal_prefill() -> Iterator[Row]:
    rounds = 24
    for batch, tokens in [(4, 2048), (1, 8192)]:
        q, k, v = (
            normal(batch, heads, tokens, HEAD, dtype=np.float16) for heads in (HEADS, KV_HEADS, KV_HEADS)
        )
        lengths = np.full(batch, tokens)
        call = {
            "q": q,
            "k": k,
            "v": v,
            "q_lens": lengths,
            "kv_lens": lengths,
            "layout": "BNSD",
            "mask": "causal_top_left",
        }
        runs = {
            "ours": our_run(ops.attention, [call] * rounds),
            **sdpa_runs([q, k, v], rounds),
        }
        seconds = seconds_in_turns(runs, rounds)
        ours = seconds.pop("ours")
        yield Row(
            f"causal prefill, {batch} x {tokens}", ours, *min(seconds.items(), key=lambda item: item[1]), 0.8
        )


def decoder() -> Iterator[Row]:
    prompt, steps = random_prompt(512, llama.VOCABULARY), 128
    with tempfile.TemporaryDirectory() as folder:
        llm = catlass_ep.LLM(llama.export(Path(folder)), {"backend": "cuda", "strict": 1})
    peer, ours, theirs, prefill = llama.torch_step(len(prompt) + steps // 2), [], [], []
    for _ in range(5):
        timed = TimedTokens(llm.stream(prompt, steps + 1, ignore_eos=True)).drained()
        ours.append(1 / (timed.decode_rate() or 0))
        prefill.append(timed.prefill_rate(len(prompt)) or 0)
        theirs.append(seconds_in_turns({"peer": peer})["peer"])
    print(
        f"Llama-3-8B's prefill of {len(prompt)}: {statistics.median(prefill):.0f} tokens/s", file=sys.stderr
    )
    yield Row("Llama-3-8B, one token", statistics.median(ours), "bf16", statistics.median(theirs), 2)


def main(names: list[str]) -> int:
    parts = {part.__name__: part for part in (w4a16, eight_bits, paged_decode, causal_prefill, decoder)}
    if unknown := set(names) - set(parts):
        sys.exit(f"there is no part '{min(unknown)}'; choose from {', '.join(parts)}")
    torch.manual_seed(0)
    print(f"{describe_gpu()['name']}, torch {torch.__version__}\n")
    print("| | ours, µs | peer | its µs | ratio | target |\n| --- | --- | --- | --- | --- | --- |")
    missed = False
    for row in (row for name in names or parts for row in parts[name]()):
        ratio = row.theirs / row.ours
        missed |= ratio < row.target
        cells = [row.name, f"{row.ours * 1e6:.1f}", row.peer, f"{row.theirs * 1e6:.1f}", f"{ratio:.2f}"]
        print("|", " | ".join(cells), f"| {row.target}{' MISSED' * (ratio < row.target)} |", flush=True)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
