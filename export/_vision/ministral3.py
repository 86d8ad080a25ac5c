"""Ministral 3 and Mistral Small 3: Pixtral's tower, like a Llama that turns patches by row and column."""

from catlass_ep._model.images.settings import ImageText
from catlass_ep._model.images.sizing import Within
from catlass_ep.export._families.description import Names
from catlass_ep.export._graph.builder import dims_of
from catlass_ep.export._vision.part import VisionConfigs, VisionPart
from catlass_ep.export._vision.tower import COLUMN, ROW, Tower, activation_of, axis_frequencies, layer_stack

_NAMES = Names(
    layers="transformer.layers",
    attention="attention",
    mlp="feed_forward",
    norms_before=("attention_norm", "ffn_norm"),
)
_EPSILON = 1e-5


def ministral3(tower: Tower, configs: VisionConfigs) -> VisionPart:
    model = configs.model
    processor = configs.processor
    config = layer_stack(configs.vision, _NAMES, _EPSILON, is_like_llama=True)
    patch = configs.vision.count("patch_size")
    group = model.count("spatial_merge_size")
    model.require({"vision_feature_layer": -1})
    configs.vision.require({"model_type": "pixtral"})
    processor.require({"spatial_merge_size": group})

    root = tower.root_of("patch_conv.weight")
    weight = tower.floats(f"{root}patch_conv.weight", config.hidden, 3, patch, patch).transpose(0, 2, 3, 1)
    x = tower.embed(f"{root}patch_conv", tower.patches(patch, group), weight, None)
    frequencies = axis_frequencies(configs.vision, config.attentions[0].head_size)
    turns = {ROW: frequencies[0::2], COLUMN: frequencies[1::2]}
    x = tower.layers(root, config, tower.rms_norm(f"{root}ln_pre", x, _EPSILON), turns)

    root = tower.root_of("patch_merger.merging_layer.weight")
    merger = f"{root}patch_merger.merging_layer"
    x = tower.grouped(merger, tower.rms_norm(f"{root}norm", x, configs.decoder.epsilon))
    tokens, patches, width = dims_of(x)
    by_channel = tower.stock(
        "Transpose", f"{merger}.by_channel", x, dims=[tokens, width, patches], perm=[0, 2, 1]
    )
    x = tower.linear(merger, tower.joined(merger, by_channel, width * patches), width)
    has_bias = model.flag("multimodal_projector_bias")
    activation = activation_of(model, "projector_hidden_act")
    x = tower.linear(f"{root}linear_1", x, configs.decoder.hidden, has_bias, activation=activation)
    token = configs.token("image_token_index")
    return VisionPart(
        embeddings=tower.linear(f"{root}linear_2", x, configs.decoder.hidden, has_bias),
        sizing=Within(longest=processor.section("size").count("longest_edge")),
        text=ImageText(
            marker=token,
            placeholder=token,
            between_rows=processor.get("image_break_token", str, "[IMG_BREAK]"),
            closing=processor.get("image_end_token", str, "[IMG_END]"),
        ),
    )
