"""Records in a decoder's graph where its linear nodes' weights come from, so that it can take adapters."""

import numpy as np
import onnx_ir as ir

from catlass_ep._model.folder import names_hub_model
from catlass_ep._model.graph_names import LORA_SITES
from catlass_ep._model.lora_sites import LoraSites, NodeSite, WeightSite, pack_factors, pack_order
from catlass_ep.custom_ops import quant_linear
from catlass_ep.export._checkpoint.lora.names import HEAD, common_name
from catlass_ep.export._checkpoint.matrices import Origin
from catlass_ep.export._graph.weights import ORIGIN, weights_of


def add_lora_sites(model: ir.Model, checkpoint_name: str) -> None:
    linears = [node for node in model.graph if node.op_type == quant_linear.name]
    nodes = [_site_of(node) for node in linears if all(w.meta.get(ORIGIN) for w in weights_of(node))]
    sites = LoraSites(base=checkpoint_name if names_hub_model(checkpoint_name) else "", nodes=nodes)
    model.metadata_props[LORA_SITES] = sites.model_dump_json(exclude_defaults=True)


def _site_of(node: ir.Node) -> NodeSite:
    origins: list[Origin] = [weight.meta[ORIGIN] for weight in weights_of(node)]
    weights = [_weight_site(origin) for origin in origins]
    if node.name == "lm_head":
        # A tied output layer has the embedding's matrix.
        weights[0].source = HEAD
    # The weights share their input, and so whatever was done to their columns.
    return NodeSite(
        node=str(node.name),
        is_quantized="scales" in quant_linear.site(node).inputs,
        weights=weights,
        column_order=pack_order(origins[0].order),
        column_factors=pack_factors(origins[0].column_factors),
    )


def _weight_site(origin: Origin) -> WeightSite:
    runs = np.split(origin.rows, np.flatnonzero(np.diff(origin.rows) != 1) + 1)
    return WeightSite(
        source=common_name(f"{origin.module}.weight"),
        shape=origin.shape,
        rows=[(int(run[0]), int(run[-1]) + 1) for run in runs],
        row_factors=pack_factors(origin.row_factors),
    )
