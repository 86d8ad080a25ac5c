"""Runs an ONNX file on OpenVINO with its default precision, for onnx_speed.py. Runs in OpenVINO's venv.

The arguments are the file and the threads. Each line of input names a .npz file of feeds, and each line of
output has the seconds of one run on them.
"""

import sys
from functools import partial

import numpy as np
import openvino
from clock import time_turn
from runtimes import wait_until_idle


def main(path: str, threads: int) -> None:
    model = openvino.Core().compile_model(path, "CPU", {"INFERENCE_NUM_THREADS": threads})
    request = model.create_infer_request()
    for line in sys.stdin:
        feeds = dict(np.load(line.strip()))
        seconds = time_turn(partial(request.infer, feeds, share_inputs=True, share_outputs=True))
        wait_until_idle()
        print(seconds, flush=True)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
