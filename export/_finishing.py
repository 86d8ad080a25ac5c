"""Turns a decoder whose weights are quantized into the graphs of an exported folder."""

from pathlib import Path

import onnx_ir as ir

from catlass_ep._base.arrays import Array
from catlass_ep._base.progress import note
from catlass_ep._model.folder import paged_graph_of
from catlass_ep.export._families.description import DecoderConfig
from catlass_ep.export._graph.feeds import example_feeds
from catlass_ep.export._graph.padded import padded_model, unpaddable_node
from catlass_ep.export._graph.step_io import add_step_io
from catlass_ep.export._output.store import ModelStore
from catlass_ep.export._portable.graph import make_portable
from catlass_ep.export._quantize.int8_attention import round_attention, try_int8_cache
from catlass_ep.export._verify.verifier import Verifier

_VERIFIED_TOKENS = 16


def verification_feeds(model: ir.Model, config: DecoderConfig) -> dict[str, Array]:
    return example_feeds(model.graph, config.vocabulary, min(_VERIFIED_TOKENS, config.context))


def save_portable(
    paged: ir.Model, config: DecoderConfig, store: ModelStore, folder: Path, verifier: Verifier
) -> None:
    """``store`` holds the paged graph's weights, and lies outside the folder."""
    model = padded_model(paged, store)
    make_portable(model, config.context)
    with ModelStore(folder / "model.onnx") as portable_store:
        portable_store.save(model, portable=True)
        verifier.check_logits("portable_graph", model, verification_feeds(model, config))


class DecoderGraphs:
    """The paged graph and, if it is wanted and possible, the padded one. Both are verified."""

    def __init__(
        self, paged: ir.Model, config: DecoderConfig, store: ModelStore, verifier: Verifier, only_paged: bool
    ) -> None:
        self._paged = paged
        self._store = store
        self._padded = None if only_paged else _padded_if_possible(paged, store)
        if self._padded:
            verifier.check_logits("padded_graph", self._padded, verification_feeds(self._padded, config))
        feeds = verification_feeds(paged, config)
        add_step_io(paged, store)
        verifier.check_logits("paged_graph", paged, feeds)

    def round_attention(self, trial_tokens: Array | None, folder: Path) -> None:
        """With ``trial_tokens``, a paged graph that has a padded one beside it may get an int8 cache."""
        round_attention(self._paged.graph)
        if self._padded:
            round_attention(self._padded.graph)
        if self._padded and trial_tokens is not None:
            try_int8_cache(self._paged, trial_tokens, self._store, folder)

    def save(self, folder: Path) -> None:
        self._store.save(self._padded or self._paged)
        if self._padded:
            self._store.save(self._paged, paged_graph_of(folder / "model.onnx").name)


def _padded_if_possible(model: ir.Model, store: ModelStore) -> ir.Model | None:
    node = unpaddable_node(model.graph)
    if node is None:
        return padded_model(model, store)
    note(
        f"{node.op_type} '{node.name}' runs only in a paged graph, so model.onnx is that graph, "
        "and onnxruntime-genai cannot run it."
    )
    return None
