"""Builds an encoder's graph: its layers, the pooling, and the steps after that."""

import re
from dataclasses import replace

import onnx_ir as ir

from catlass_ep.export._checkpoint.base import Checkpoint
from catlass_ep.export._checkpoint.score_heads import head_steps, logit_step
from catlass_ep.export._checkpoint.sentence_modules import Pooling
from catlass_ep.export._checkpoint.sentence_settings import SentenceSettings
from catlass_ep.export._checkpoint.tensors import Tensors
from catlass_ep.export._families.bert import BertConfig
from catlass_ep.export._families.description import DecoderConfig
from catlass_ep.export._families.encoders import EncoderConfig
from catlass_ep.export._graph.builder import GraphBuilder
from catlass_ep.export._layers.bert import BertBuilder, root_of
from catlass_ep.export._layers.decoder import add_layer
from catlass_ep.export._layers.interface import Interface
from catlass_ep.export._layers.parts import Parts
from catlass_ep.export._layers.pooling import PoolingBuilder
from catlass_ep.export._layers.real_tokens import RealTokens

# The heads of training, and indices and frequencies that older versions of transformers stored.
_UNUSED = re.compile(
    r"^(cls|lm_head|vocab_\w+|head|decoder)\.|pooler\.|\.(position_ids|token_type_ids|inv_freq)$"
)


def build_encoder(
    builder: GraphBuilder, checkpoint: Checkpoint, config: EncoderConfig, settings: SentenceSettings
) -> ir.Model:
    settings = _with_score_head(checkpoint, config, settings)
    tokens = RealTokens(builder, settings.only_token)
    if isinstance(config.body, BertConfig):
        x = BertBuilder(builder, checkpoint, config.body, tokens).build()
    else:
        x = _decoder_layers(builder, checkpoint, config.body, tokens)
    checkpoint.refuse_unused({name for name in checkpoint.unread() if not _UNUSED.search(name)})
    pooling = PoolingBuilder(builder, tokens.mask, settings)
    return pooling.finish(x if settings.only_token else pooling.pool(tokens.with_padding(x)))


def _with_score_head(
    checkpoint: Checkpoint, config: EncoderConfig, settings: SentenceSettings
) -> SentenceSettings:
    """A head among the checkpoint's own tensors is one more pooling, with steps after it."""
    body = config.body
    if config.head:
        root = root_of(checkpoint, body) if isinstance(body, BertConfig) else ""
        steps = head_steps(checkpoint, config, root, settings.score_activation)
        return replace(settings, pooling=Pooling((config.head.pooling,)), steps=steps)
    if settings.scored_tokens:
        assert isinstance(body, DecoderConfig)
        step = logit_step(checkpoint, body, settings.scored_tokens, settings.score_activation)
        return replace(settings, pooling=Pooling(("lasttoken",)), steps=(step,))
    return settings


class _EncoderInterface(Interface):
    """Shows a decoder's layers the real tokens of padded texts. There are no states."""

    def __init__(self, builder: GraphBuilder, tokens: RealTokens) -> None:
        self._tokens = tokens
        super().__init__(builder, ir.DataType.FLOAT)

    def _add_inputs(self) -> None:
        self.ids = self._tokens.ids
        self.q_lens = self._tokens.lengths

    def wanted(self, name: str, x: ir.Value) -> ir.Value:
        return self._tokens.wanted(name, x)


def _decoder_layers(
    builder: GraphBuilder, checkpoint: Checkpoint, config: DecoderConfig, tokens: RealTokens
) -> ir.Value:
    tensors = Tensors(checkpoint, config, None)
    parts = Parts(builder, tensors, config, _EncoderInterface(builder, tokens))
    table = tensors.matrix(tensors.embedding, config.vocabulary, config.hidden)
    x = parts.look_up(table.name, table, config.embedding_scale)
    if config.names.embedding_norm:
        x = parts.norm(tensors.root + config.names.embedding_norm, x)
    for index in range(len(config.layers)):
        x = add_layer(parts, index, x)
    return parts.norm(tensors.root + config.names.final_norm, x)
