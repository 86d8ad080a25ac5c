"""Runs a paged decoder with its weights, activations and cache on the device."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnxruntime as ort
import torch
from torch import Tensor

from catlass_ep._base.arrays import Array, as_array
from catlass_ep._base.errors import InputError
from catlass_ep._base.progress import note
from catlass_ep._engine.bindings import QUICK_TOKENS, Binding
from catlass_ep._engine.runners import PAGE_TOKENS, DeviceBinder, Runner
from catlass_ep._model import graph_names as names
from catlass_ep._provider.session import node_records
from catlass_ep.ascend._outbound.node import Refused
from catlass_ep.ascend._outbound.npu import Npu
from catlass_ep.ascend._outbound.pools import PAGE, Pool, padded_size
from catlass_ep.ascend._outbound.program import Program
from catlass_ep.custom_ops._attention.kv_cache import head_size

_MOST_GRAPHS = 32
_FIRST_PAGES = 16
assert PAGE == PAGE_TOKENS


def binder_for(runner: Runner) -> DeviceBinder | None:
    """Returns None, and says why, if the model must run node by node."""
    npu = Npu.found()
    try:
        if not runner.is_paged:
            raise Refused("only our exports' graph with pages can stay there")
        for node in node_records(runner.session):
            if node.asked:
                raise Refused(f"{node.op_type} '{node.name}' runs on the CPU")
        program = Program(npu, runner.folder.model, runner.folder.logits_name)
    except Refused as reason:
        note(f"catlass_ep: activations and the cache are copied to the NPU at each node, since {reason}")
        return None
    shapes = {}
    for state in runner.states:
        # With one page of one token, only the axis of the heads can be longer than 1.
        _, *heads, last = runner.cache_shape(state, 1, 1)
        shapes[state.past] = (max(heads), head_size(runner.cache_type(state), last))
    return lambda pages: ResidentBinding(npu, program, shapes, pages)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


class _Replay:
    """A step's inputs at fixed addresses, and from its second use on, its captured graph."""

    def __init__(self, npu: Npu, feeds: Mapping[str, Array]) -> None:
        self._npu = npu
        self._sent = dict(feeds)
        self.inputs = {name: npu.put(array) for name, array in feeds.items()}
        self.graph: Any = None
        self.logits: Tensor | None = None

    def update(self, feeds: Mapping[str, Array]) -> None:
        for name, array in feeds.items():
            # Send only what has changed: a long context's block table stays nearly the same.
            changed = np.flatnonzero(array != self._sent[name])
            if changed.size:
                self.inputs[name].view(-1)[self._npu.put(changed)] = self._npu.put(array.ravel()[changed])
        self._sent = dict(feeds)


class ResidentBinding(Binding):
    """Owns the KV pools, in fp16 whatever the graph declares. They grow as their pages come into use."""

    def __init__(self, npu: Npu, program: Program, shapes: Mapping[str, tuple[int, int]], pages: int) -> None:
        self._npu = npu
        self._program = program
        self._most_pages = pages
        self._pages = 0
        self._pools = {
            name: Pool(
                torch.zeros(0, heads, PAGE, padded_size(size), dtype=torch.half, device=npu.device), size
            )
            for name, (heads, size) in shapes.items()
        }
        self._replays: OrderedDict[Any, _Replay] = OrderedDict()

    def bind_input(self, name: str, value: ort.OrtValue) -> None:
        raise AssertionError("no state is on the host")

    bind_output = bind_input

    def _make_room(self, pages: int) -> None:
        if pages > self._pages:
            self._replays.clear()
            self._pages = min(max(_power_of_two(pages), _FIRST_PAGES), self._most_pages)
            for pool in self._pools.values():
                more = pool.tensor.new_zeros(self._pages - len(pool.tensor), *pool.tensor.shape[1:])
                pool.tensor = torch.cat([pool.tensor, more])

    def run(self, feeds: Mapping[str, Array], tokens: int, options: ort.RunOptions | None) -> None:
        table = feeds[names.BLOCK_TABLE]
        with torch.no_grad(), self._npu.as_current():
            self._make_room(int(table.max()) + 1)
            if tokens > QUICK_TOKENS or self._npu.device.type != "npu":
                logits = self._eagerly(_Replay(self._npu, feeds), feeds)
            else:
                # Pad the table to a power of two, so that one graph serves until the context has doubled.
                spare = min(_power_of_two(table.shape[1]), self._pages) - table.shape[1]
                logits = self._replayed({**feeds, names.BLOCK_TABLE: np.pad(table, [(0, 0), (0, spare)])})
            self._logits = as_array(logits)

    def _eagerly(self, replay: _Replay, feeds: Mapping[str, Array]) -> Tensor:
        return self._program(replay.inputs | self._pools, {names.Q_LENS: feeds[names.Q_LENS]})

    def _replayed(self, feeds: Mapping[str, Array]) -> Tensor:
        key = (feeds[names.Q_LENS].tobytes(), *(array.shape for array in feeds.values()))
        replay = self._replays.get(key)
        if replay is None:
            if len(self._replays) == _MOST_GRAPHS:
                self._replays.popitem(last=False)
            # Capture only at the second use: many shapes never recur, and a first run compiles kernels.
            self._replays[key] = replay = _Replay(self._npu, feeds)
            return self._eagerly(replay, feeds)
        self._replays.move_to_end(key)
        replay.update(feeds)
        if replay.logits is None:
            runtime = torch.get_device_module("npu")
            replay.graph = runtime.NPUGraph()
            with runtime.graph(replay.graph):
                replay.logits = self._eagerly(replay, feeds)
        replay.graph.replay()
        return replay.logits

    def output(self, name: str) -> Array:
        if name != self._program.result:
            raise InputError(f"a decoder that stays on an NPU gives only its logits, but not '{name}'")
        return self._logits
