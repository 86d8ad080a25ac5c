"""Writes checkpoints in the formats of GPTQ, AWQ, compressed-tensors and fp8, one integer at a time.

Each writer takes a matrix's shape, and returns its tensors and the floats that they stand for.
"""

import json

import ml_dtypes
import numpy as np
import torch
from nodes import tensor_of
from safetensors.torch import save_file


def words(codes, bits):
    """Each row as one long little-endian integer, cut into int32."""
    size = -(-codes.shape[1] * bits // 32) * 4
    rows = (
        sum(int(code) << (bits * i) for i, code in enumerate(row)).to_bytes(size, "little") for row in codes
    )
    return np.array([np.frombuffer(row, "<i4") for row in rows])


def integers(rng, n, k, bits, group, shuffled=False, symmetric=False):
    owner = np.arange(k) // (group or k)
    owner = rng.permutation(owner) if shuffled else owner
    codes, middle = rng.integers(1 << bits, size=(n, k)), 1 << (bits - 1)
    scales = (rng.uniform(0.1, 0.3, (n, owner.max() + 1)) / middle).astype(np.float16)
    zeros = np.full(scales.shape, middle) if symmetric else rng.integers(1, 1 << bits, size=scales.shape)
    return (
        codes,
        scales,
        zeros,
        owner.astype(np.int32),
        (codes - zeros[:, owner]) * scales[:, owner].astype(float),
    )


def gptq(bits=4, group=32, shuffled=False, version=1, symmetric=False):
    def write(rng, n, k):
        codes, scales, zeros, owner, floats = integers(rng, n, k, bits, group, shuffled, symmetric)
        # Without a zero point of 0, every writer of format 1 agrees. The fixtures cover the rest.
        qzeros = words(zeros.T - (version == 1), bits)
        return {"qweight": words(codes, bits).T, "qzeros": qzeros, "scales": scales.T, "g_idx": owner}, floats

    config = {"quant_method": "gptq", "bits": bits, "group_size": group or -1, "desc_act": shuffled}
    return write, config | ({"checkpoint_format": "gptq_v2"} if version == 2 else {})


def awq():
    def shuffled_words(table):
        return words(table.T.reshape(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].reshape(table.T.shape), 4)

    def write(rng, n, k):
        codes, scales, zeros, _, floats = integers(rng, n, k, 4, 32)
        return {"qweight": shuffled_words(codes), "qzeros": shuffled_words(zeros), "scales": scales.T}, floats

    return write, {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM", "zero_point": True}


def _compressed_config(form, **weights):
    return {
        "quant_method": "compressed-tensors",
        "format": form,
        "config_groups": {"group_0": {"weights": weights}},
    }


def packed(bits=4, group=64, symmetric=True, shuffled=False):
    def write(rng, n, k):
        codes, scales, zeros, owner, floats = integers(rng, n, k, bits, group, shuffled, symmetric)
        tensors = {
            "weight_packed": words(codes, bits),
            "weight_scale": scales,
            "weight_shape": np.array([n, k]),
        }
        tensors |= {} if symmetric else {"weight_zero_point": words(zeros.T, bits).T}
        return tensors | ({"weight_g_idx": owner} if shuffled else {}), floats

    return write, _compressed_config("pack-quantized", num_bits=bits, group_size=group, type="int")


def int8_by_channel():
    def write(rng, n, k):
        codes, scales = (
            rng.integers(-128, 128, (n, k), np.int8),
            rng.uniform(1e-3, 3e-3, (n, 1)).astype(ml_dtypes.bfloat16),
        )
        return {
            "weight": codes,
            "weight_scale": scales,
            "input_scale": np.ones(1, np.float32),
        }, codes * scales.astype(float)

    return write, _compressed_config("int-quantized", num_bits=8, type="int")


def fp8(block=None):
    def write(rng, n, k):
        codes, side = rng.normal(0, 50, (n, k)).astype(ml_dtypes.float8_e4m3fn), block or max(n, k)
        scales = rng.uniform(2e-3, 4e-3, (-(-n // side), -(-k // side))).astype(np.float32)
        floats = codes.astype(float) * np.kron(scales, np.ones((side, side)))[:n, :k]
        return {"weight": codes} | (
            {"weight_scale_inv": scales} if block else {"weight_scale": scales[0]}
        ), floats

    if block:
        return write, {"quant_method": "fp8", "weight_block_size": [block, block]}
    return write, _compressed_config("float-quantized", num_bits=8, type="float")


def mxfp4():
    def write(rng, n, k):
        codes, exponents = rng.integers(16, size=(n, k)), rng.integers(121, 124, (n, -(-k // 32)), np.uint8)
        levels = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes % 8] * np.where(codes < 8, 1, -1)
        floats = levels * np.exp2(exponents - 127.0)[:, np.arange(k) // 32]
        return {
            "weight_packed": (codes[:, ::2] + 16 * codes[:, 1::2]).astype(np.uint8),
            "weight_scale": exponents,
        }, floats

    return write, _compressed_config("mxfp4-pack-quantized", num_bits=4, group_size=32, type="float")


def save_quantized(model, folder, form):
    """Returns the float model that the checkpoint stands for."""
    from safetensors.torch import load_file

    (write, config), rng = form, np.random.default_rng(0)
    model.save_pretrained(folder)
    path, tensors = folder / "model.safetensors", {}
    floats = {name: tensor.clone() for name, tensor in load_file(path).items()}
    for name, tensor in floats.items():
        if "layers" in name and tensor.ndim == 2 and not name.endswith("gate.weight"):
            stored, decoded = write(rng, *tensor.shape)
            tensor.copy_(torch.from_numpy(decoded))
            tensors |= {name.removesuffix("weight") + key: tensor_of(array) for key, array in stored.items()}
        else:
            tensors[name] = tensor
    save_file(floats, path)
    expected = type(model).from_pretrained(folder, attn_implementation="eager").eval()
    path.unlink()
    save_file(tensors, path)
    (folder / "config.json").write_text(json.dumps(model.config.to_dict() | {"quantization_config": config}))
    return expected
