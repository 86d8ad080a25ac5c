"""Tiny models that see images, with seeded weights, and transformers' own processor for each."""

import base64
import importlib
import io
import sys
from typing import NamedTuple
from unittest import mock

import numpy as np
import tokenizers
import torch
import transformers
from families import randomized, tiny_config
from PIL import Image

from catlass_ep._model.messages import conversation_of

_SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
_SIGLIP = {**_SIZES, "patch_size": 4}
_COLOURS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.25, 0.2]}
_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}:\n{% if m.content is string %}{{ m.content }}"
    "{% else %}{% for p in m.content %}{{ 'MARKER' if p.type == 'image' else p.text }}{% endfor %}"
    "{% endif %}</s>{% endfor %}{{ 'assistant:' if add_generation_prompt }}"
)
_GEMMA_TOKENS = {"boi_token": "<|image>", "image_token": "<|image|>", "eoi_token": "<image|>"}
_VOCABULARY = 300


class Seeing(NamedTuple):
    model: object
    processor: object

    def save(self, folder):
        self.model.save_pretrained(folder)
        if hasattr(self.processor, "video_processor"):
            self.processor.image_processor.save_pretrained(folder)
            self.processor.tokenizer.save_pretrained(folder)
        else:
            self.processor.save_pretrained(folder)
        return folder

    def inputs(self, messages):
        """What the processor makes of messages whose parts are texts and Pillow images."""
        parts = [part for m in messages if isinstance(m["content"], list) for part in m["content"]]
        images = [part["image"] for part in parts if part["type"] == "image"]
        text = self.processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        return self.processor(
            text=[text], images=[images] if images else None, add_special_tokens=False, return_tensors="pt"
        )

    def logits(self, messages, answer=()):
        inputs = dict(self.inputs(messages))
        more = torch.tensor([list(answer)], dtype=torch.int64)
        inputs["input_ids"] = torch.cat([inputs["input_ids"], more], 1)
        del inputs["attention_mask"]
        for name in {"token_type_ids", "mm_token_type_ids"} & inputs.keys():
            inputs[name] = torch.cat([inputs[name], 0 * more], 1)
        with torch.no_grad():
            return self.model(**inputs).logits[0].numpy()


def asking(*parts):
    """A user's message of texts and Pillow images."""
    typed = [
        {"type": "text", "text": p} if isinstance(p, str) else {"type": "image", "image": p} for p in parts
    ]
    return [{"role": "user", "content": typed}]


def our_prompt(llm, messages):
    return llm._engine.encode_chat(conversation_of(messages))


def noise(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8))


def file_bytes(image, kind="PNG", **settings):
    file = io.BytesIO()
    image.save(file, kind, **settings)
    return file.getvalue()


def data_url(image):
    return f"data:image/png;base64,{base64.b64encode(file_bytes(image)).decode()}"


def _tokenizer(marker, tokens, **named):
    """A token for each byte. Line feeds also merge, so that an image's text and the template's share one."""
    letters = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "<s>", "</s>", "ĊĊ", "ĊĊĊ"]
    merges = [("Ċ", "Ċ"), ("ĊĊ", "Ċ")]
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE(dict(zip(letters, range(999), strict=False)), merges)
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<s>", "</s>", *tokens, *named.values()])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<s>",
        eos_token="</s>",
        pad_token="</s>",
        chat_template=_TEMPLATE.replace("MARKER", marker),
        extra_special_tokens=named,
    )


def _processor(kind, **parts):
    # Processors of videos need torchvision, and take no part here.
    with mock.patch.object(kind, "check_argument_for_proper_class"):
        return kind(**parts, chat_template=parts["tokenizer"].chat_template)


def _model(kind, family, vision, text_changes=None, **own):
    text = tiny_config(family, vocab_size=_VOCABULARY, pad_token_id=257, **(text_changes or {}))
    config = transformers.AutoConfig.for_model(kind, text_config=text, vision_config=vision, **own)
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager")
    randomized(model)
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if name.endswith(("_min", "_max")):
                tensor += -1.5 if name.endswith("_min") else 1.5
            elif "vision_tower" in name and name.endswith("q_norm.weight"):
                # Gemma 4 leaves the scale of its scores to these gains.
                tensor /= 4
            elif name.endswith(
                ("norm1.weight", "norm2.weight", "merger.norm.weight", "ln1.weight", "ln2.weight")
            ):
                tensor.normal_(1, 0.15)
    return model


def _smolvlm(kind="idefics3", splits=True):
    tiles = [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)]
    tokenizer = _tokenizer("<image>", ["<image>", "<fake_token_around_image>", "<global-img>", *tiles])
    # Its tiles have two pixels more than their patches cover.
    pixels = transformers.Idefics3ImageProcessorPil(
        size={"longest_edge": 50}, max_image_size={"longest_edge": 18}, do_image_splitting=splits, **_COLOURS
    )
    own = {
        "scale_factor": 2,
        "image_token_id": tokenizer.convert_tokens_to_ids("<image>"),
        "pad_token_id": 257,
    }
    return Seeing(
        _model(kind, "mistral", {**_SIGLIP, "image_size": 18}, {"sliding_window": None}, **own),
        _processor(
            transformers.Idefics3Processor, image_processor=pixels, tokenizer=tokenizer, image_seq_len=4
        ),
    )


def _qwen3_5(kind="qwen3_5"):
    tokens = {"vision_start_token_id": "<|vision_start|>", "image_token_id": "<|image_pad|>"}
    tokens |= {"vision_end_token_id": "<|vision_end|>"}
    tokenizer = _tokenizer("".join(tokens.values()), [*tokens.values(), "<|video_pad|>"])
    ids = {key: tokenizer.convert_tokens_to_ids(token) for key, token in tokens.items()}
    vision = {"hidden_size": 32, "intermediate_size": 48, "depth": 2, "num_heads": 2, "patch_size": 4}
    vision |= {"out_hidden_size": 64, "num_position_embeddings": 25}
    rope = {
        "rope_theta": 100.0,
        "partial_rotary_factor": 0.5,
        "mrope_section": [4, 2, 2],
        "rope_type": "default",
    }
    pixels = transformers.Qwen2VLImageProcessorPil(
        patch_size=4, size={"shortest_edge": 400, "longest_edge": 3000}
    )
    return Seeing(
        _model(kind, kind, vision, {"rope_parameters": rope}, **ids),
        _processor(
            transformers.Qwen3VLProcessor, image_processor=pixels, tokenizer=tokenizer, video_processor=None
        ),
    )


def _gemma3():
    tokenizer = _tokenizer("<|image>", [], **_GEMMA_TOKENS)
    ids = {f"{key}_index": tokenizer.convert_tokens_to_ids(token) for key, token in _GEMMA_TOKENS.items()}
    pixels = transformers.Gemma3ImageProcessorPil(size={"height": 40, "width": 40}, **_COLOURS)
    # With a tied embedding, the model would only repeat the prompt's last token.
    untied = {"tie_word_embeddings": False}
    # An image has more tokens than the sliding window holds.
    return Seeing(
        _model(
            "gemma3", "gemma3", {**_SIGLIP, "image_size": 40}, untied, mm_tokens_per_image=25, **untied, **ids
        ),
        _processor(
            transformers.Gemma3Processor, image_processor=pixels, tokenizer=tokenizer, image_seq_length=25
        ),
    )


def _gemma4(kind, vision, text_changes, pixels):
    tokenizer = _tokenizer("<|image|>", [], **_GEMMA_TOKENS, boa_token="<|audio>", eoa_token="<audio|>")
    ids = {f"{key}_id": tokenizer.convert_tokens_to_ids(token) for key, token in _GEMMA_TOKENS.items()}
    others = {"feature_extractor": None, "video_processor": None}
    return Seeing(
        _model(kind, kind, {**vision, "patch_size": 2}, text_changes, **ids),
        _processor(transformers.Gemma4Processor, image_processor=pixels, tokenizer=tokenizer, **others),
    )


def _gemma4_with_tower(is_large):
    """The small published models clip their products, and the large ones let an image's tokens see ahead."""
    vision = {**_SIZES, "num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 256}
    vision |= {"standardize": is_large, "use_clipped_linears": not is_large}
    text = {
        "vocab_size_per_layer_input": _VOCABULARY,
        "use_bidirectional_attention": "vision" if is_large else None,
    }
    return _gemma4(
        "gemma4", vision, text, transformers.Gemma4ImageProcessorPil(patch_size=2, max_soft_tokens=70)
    )


class _MergedPatches(transformers.Gemma4ImageProcessorPil):
    """Stands in for the unified model's image processor, which needs torchvision."""

    def _preprocess(self, images, **settings):
        return super()._preprocess(images, **settings | {"patch_size": 6, "pooling_kernel_size": 1})


def _gemma4_unified():
    vision = {"mm_embed_dim": 32, "output_proj_dims": 32, "mm_posemb_size": 70}
    text = {"use_bidirectional_attention": "vision", "sliding_window": 80}
    return _gemma4("gemma4_unified", vision, text, _MergedPatches(patch_size=2, max_soft_tokens=70))


def _pixtral_processor():
    """Its module takes a function from the image processor for torchvision, which that for Pillow has too."""
    package = "transformers.models.pixtral"
    with_pillow = importlib.import_module(f"{package}.image_processing_pil_pixtral")
    sys.modules.setdefault(f"{package}.image_processing_pixtral", with_pillow)
    return importlib.import_module(f"{package}.processing_pixtral").PixtralProcessor


def _ministral3():
    tokenizer = _tokenizer("[IMG]", ["[IMG]", "[IMG_BREAK]", "[IMG_END]"])
    own = {"image_token_index": tokenizer.convert_tokens_to_ids("[IMG]"), "spatial_merge_size": 2}
    vision = {**_SIZES, "model_type": "pixtral", "patch_size": 4, "image_size": 48, "hidden_act": "silu"}
    pixels = transformers.PixtralImageProcessorPil(size={"longest_edge": 48}, patch_size=4)
    parts = {"image_processor": pixels, "tokenizer": tokenizer, "patch_size": 4, "spatial_merge_size": 2}
    return Seeing(_model("mistral3", "ministral3", vision, **own), _processor(_pixtral_processor(), **parts))


SEEING = {
    "smolvlm": _smolvlm,
    "smolvlm 2 without tiles": lambda: _smolvlm("smolvlm", splits=False),
    "qwen3_5": _qwen3_5,
    "qwen3_5_moe": lambda: _qwen3_5("qwen3_5_moe"),
    "gemma3": _gemma3,
    "gemma4 small": lambda: _gemma4_with_tower(is_large=False),
    "gemma4 large": lambda: _gemma4_with_tower(is_large=True),
    "gemma4_unified": _gemma4_unified,
    "ministral3": _ministral3,
}
