"""Reads cases.csv. Fields hold name=value pairs; U, I and N are uniform, integer and normal distributions."""

import csv
import os
import re
import zlib
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx_ir as ir

from catlass_ep._provider.plugin import describe

FULL_SIZE = bool(os.environ.get("CATLASS_FULL_SIZE"))
TYPES = {
    "fp16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "fp32": np.float32,
    "int8": np.int8,
    "int4": np.int8,
    "int32": np.int32,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
}
# The cases that take over two seconds with their reference, and their sizes unless CATLASS_FULL_SIZE is set.
SCALED_DOWN = {
    "post_.*": {"n": "8", "h": "448"},
    "grouped_(m|k)(_trans_b|_quant_.*)?": {"n": "72", "m": "200"},
    "grouped_k_mostly_empty": {"n": "72", "m": "200"},
    "mx_a8w4_grouped_48_experts": {"n": "72", "k": "512"},
    "broadcast_block_quant": {"batch": "200"},
}


def pairs(field):
    return dict(item.split("=", 1) for item in field.replace(" (unconfirmed)", "").split(";"))


def same_bits(a, b):
    return a.tobytes() == b.tobytes()


def other_kernels(op_names):
    """An alias is the same code as another of them."""
    return [
        {f"kernel.op.{op['type']}": kernel["name"]}
        for op in describe()["ops"]
        for kernel in op["kernels"]
        if op["domain"] == "ai.catlass"
        and op["type"] in op_names
        and not kernel["alias_of"]
        and kernel["name"] != "reference"
    ]


class Case:
    def __init__(self, row):
        self.name, self.op, self.variant, self.rule = row["case"], row["op"], row["variant"], row["tolerance"]
        self.types, self.options, self.shape = (
            pairs(row["dtypes"]),
            pairs(row["options"]),
            pairs(row["shape"]),
        )
        for pattern, sizes in SCALED_DOWN.items():
            if re.fullmatch(pattern, self.name) and not FULL_SIZE:
                self.shape |= sizes
        self.rng = np.random.default_rng(zlib.crc32(self.name.encode()))
        self.runs, self._replayed = [], None

    def results(self, outputs, op_names, options, reference):
        """`outputs(options)` and the reference. At full size it also keeps what every other kernel gives."""
        if self._replayed is not None:
            return next(self._replayed)
        distinct = [outputs(options)]
        for rules in other_kernels(op_names) if FULL_SIZE else []:
            found = outputs(options | rules)
            if not any(all(map(same_bits, found, known)) for known in distinct):
                distinct.append(found)
        self.runs.append((distinct, reference()))
        return distinct[0], self.runs[-1][1]

    def replays(self, row):
        """The same case again for each other result, so that its own rule judges that too."""
        for index in range(1, max(len(distinct) for distinct, _ in self.runs)):
            again = Case(row)
            again._replayed = (
                (distinct[index % len(distinct)], expected) for distinct, expected in self.runs
            )
            yield again

    def sizes(self, *names):
        return [int(self.draw(self.shape[name])) for name in names]

    def numbers(self, option):
        return [int(item) for item in self.options[option].split("|")]

    def flags(self, *names):
        """Those of these attributes that the case sets."""
        found = {name: self.options[name].split(" ")[0] for name in names if name in self.options}
        return {name: int(value) if value.isdecimal() else value for name, value in found.items()}

    def type(self, name):
        return TYPES[self.types[name]]

    def type_number(self, name):
        return int(ir.DataType.from_numpy(np.dtype(self.type(name))))

    def draw(self, spec, *shape):
        found = re.match(r"([UIN])\((.+?)(?:\.\.|/)(.+?)\)", spec)
        if not found:
            return np.full(shape, float(spec))
        kind, first, second = found[1], float(found[2]), float(found[3])
        if kind == "I":
            return self.rng.integers(int(first), int(second) + 1, shape, np.int16)
        if kind == "U":
            return first + (second - first) * self.rng.random(shape, np.float32)
        return first + second * self.rng.standard_normal(shape, np.float32)

    def data(self, name, *shape, dtype=None):
        spec = self.options.get(name, self.options.get("data"))
        return self.draw(spec, *shape).astype(dtype or self.type(name))

    def groups(self, count, length):
        spec = self.options["groups"]
        if spec.startswith("random"):
            ends = np.sort(self.rng.integers(0, length + 1, count))
            ends[-1] = length if spec == "random_full" else ends[-1]
            return ends
        if spec.startswith("I("):
            return np.diff(np.minimum(self.draw(spec, count).cumsum(), length), prepend=0).astype(np.int64)
        return np.array(self.numbers("groups"))


with Path(__file__).with_name("cases.csv").open(newline="") as file:
    ROWS = list(csv.DictReader(file))
