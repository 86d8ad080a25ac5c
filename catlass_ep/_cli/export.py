"""Export a Llama-family checkpoint to ONNX."""

import argparse
import time

from catlass_ep._cli.shared import print_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a Hugging Face folder or hub id")
    parser.add_argument("out", help="the folder to write")
    parser.add_argument("--quant", default="w4a8", help="w4a8 (default), w8a8 or none")
    parser.add_argument("--kv-cache", help="fp16 or fp32; default: fp16, or fp32 with --quant none")
    parser.add_argument("--method", default="rtn", help="rtn: round to nearest")


def run(arguments: argparse.Namespace) -> int:
    # Imported here, since it loads onnx, which the other commands do not need.
    from catlass_ep.export import export_llm

    start = time.perf_counter()
    folder = export_llm(
        arguments.model, arguments.out, arguments.quant, kv_cache=arguments.kv_cache, method=arguments.method
    )
    seconds = time.perf_counter() - start
    size = sum((folder / name).stat().st_size for name in ("model.onnx", "model.onnx.data"))
    if arguments.json:
        print_json({"folder": str(folder), "quant": arguments.quant, "bytes": size, "seconds": seconds})
    else:
        print(f"Wrote {folder} ({arguments.quant}, {size / 1e6:.1f} MB) in {seconds:.1f} s")
    return 0
