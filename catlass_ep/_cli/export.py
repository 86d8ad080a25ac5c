"""Export a language model's checkpoint to ONNX."""

import argparse
import time

from catlass_ep._base.progress import note
from catlass_ep._cli.shared import FAILED_COMPARISON, print_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="the folder or hub id of a model or of a PEFT adapter, or a GGUF file")
    parser.add_argument("out", help="the folder to write")
    parser.add_argument(
        "--quant",
        default="rotated",
        help="the format of the weights: rotated (default), with 2 to 8 bits as each matrix needs; w4a8, "
        "w8a8, w8a8-token, w4a16 or w8a16, by the bits of weights (w) and activations (a); fp8, mxfp8 or "
        "mxfp4; or none to keep the floats",
    )
    parser.add_argument(
        "--kv-cache",
        help="the type of the KV cache: fp16, fp32 or int8; default: fp16, or fp32 with --quant none",
    )
    parser.add_argument(
        "--paged",
        action="store_true",
        help="write only the graph whose KV cache lies in pages, which onnxruntime-genai cannot run",
    )
    parser.add_argument(
        "--portable",
        action="store_true",
        help="write only stock ops, which onnxruntime and onnxruntime-genai run at full speed without this "
        "provider; the default quant is then w4a8",
    )
    parser.add_argument(
        "--table",
        default="blocks",
        help="unless it is rotated, an embedding that is also the output layer gets a scale for each of its "
        "blocks (default), or for each of its rows, which is smaller",
    )
    parser.add_argument(
        "--method",
        default="quick",
        help="quick (default) calibrates on sample text; gptq does so more exactly, and takes several times "
        "as long; rtn rounds each weight to the nearest value, which takes seconds but loses far more",
    )
    parser.add_argument(
        "--size",
        type=float,
        metavar="MB",
        help="the largest size of the weights file; the most sensitive matrices get the most bits",
    )
    parser.add_argument(
        "--calibration", metavar="FILE", help="text to calibrate on; by default the model writes some itself"
    )
    parser.add_argument(
        "--task",
        help="generate, embed or rerank, for a Qwen3 or Gemma 3 checkpoint; by default its files decide",
    )
    parser.add_argument(
        "--text-only", action="store_true", help="leave out the vision part of a model that sees images"
    )
    parser.add_argument("--verify", action="store_true", help="run and check the graph after each pass")
    parser.add_argument("--save-tensors", metavar="FOLDER", help="verify, and keep each pass's tensors there")


def run(arguments: argparse.Namespace) -> int:
    # Imported here, since the other commands do not need onnx.
    import onnx_ir as ir

    from catlass_ep._model.footprint import weight_bytes
    from catlass_ep.export import PassVerificationError, export_llm
    from catlass_ep.export._arguments import portable_quant
    from catlass_ep.export._llm import KEPT_QUANT

    start = time.perf_counter()
    verify_options = {
        "enable_pass_verify": bool(arguments.verify or arguments.save_tensors),
        "pass_verify_save_tensor": bool(arguments.save_tensors),
        "pass_verify_save_tensor_dir": arguments.save_tensors,
    }
    try:
        folder = export_llm(
            arguments.model,
            arguments.out,
            arguments.quant,
            kv_cache=arguments.kv_cache,
            paged=arguments.paged,
            portable=arguments.portable,
            table=arguments.table,
            method=arguments.method,
            size=arguments.size,
            calibration=arguments.calibration,
            verify_options=verify_options,
            task=arguments.task,
            text_only=arguments.text_only,
        )
    except PassVerificationError as error:
        note(f"catlass-ep: {error}")
        return FAILED_COMPARISON
    seconds = time.perf_counter() - start
    size = weight_bytes(folder)
    asked = portable_quant(arguments.quant, None, False) if arguments.portable else arguments.quant
    quant = ir.load(folder / "model.onnx").metadata_props.get(KEPT_QUANT, asked)
    if arguments.json:
        print_json({"folder": str(folder), "quant": quant, "bytes": size, "seconds": seconds})
    else:
        print(f"Wrote {folder} ({quant}, {size / 1e6:.1f} MB) in {seconds:.1f} s")
    return 0
