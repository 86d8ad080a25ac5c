"""Compiles one kernel with PyPTO's verifier on, in a process of its own. The verdicts go to its files."""

import ctypes
import json
import sys

import numpy as np
import pypto
import torch

from catlass_ep.ascend._pypto import kernels
from catlass_ep.ascend._pypto.cases import CASES
from catlass_ep.ascend._pypto.tiles import Tiles


def main(op: str, tiles: dict[str, int], calculator: str, spoils: bool) -> None:
    ctypes.CDLL(calculator, ctypes.RTLD_GLOBAL)
    case = CASES[op](np.random.default_rng(0), Tiles(**tiles))
    golden = torch.tensor(case.golden)
    if spoils:
        golden[-1] += 1
    tensors = [*map(torch.tensor, case.inputs), torch.zeros_like(golden)]
    matrices = [pypto.from_torch(tensor, f"matrix_{index}") for index, tensor in enumerate(tensors)]
    pypto.runtime._device_init()
    pypto.set_options(runtime_options={"run_mode": pypto.RunMode.SIM.value})
    pypto.set_verify_options(enable_pass_verify=True)
    # Not through pypto.frontend.jit, which without a device verifies zeros, and so passes anything.
    pypto.set_verify_golden_data(matrices, [*[None] * len(case.inputs), golden])
    with pypto.function(case.kernel, *matrices):
        getattr(kernels, case.kernel)(*matrices, Tiles(**tiles), **case.settings)


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
