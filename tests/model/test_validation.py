"""What the declared limits accept, and how a refusal names the field."""

import json
import math
import re
from types import MappingProxyType

import numpy as np
import pytest
from pydantic import Json

from catlass_ep import InputError
from catlass_ep._base.validation import checked
from catlass_ep._engine.params import SamplingParams
from catlass_ep._model.encoder_texts import TextSettings
from catlass_ep._model.folder import ModelFolder
from catlass_ep._model.graph_names import SAMPLING
from catlass_ep._model.messages import checked_tools, conversation_of
from catlass_ep._model.sampling_defaults import read_sampling


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("max_new_tokens", np.int64(0)),
        ("seed", 2**70),
        ("temperature", np.float32(0.5)),
        ("top_p", 1),
        ("logit_bias", MappingProxyType({np.uint8(1): -100})),
        ("json_schema", MappingProxyType({"type": "object"})),
    ],
)
def test_a_setting_is_kept_as_it_was_given(name, value):
    assert getattr(SamplingParams(**{name: value}), name) is value


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_new_tokens": True}, "max_new_tokens is True, but must be a whole number, 0 or more"),
        ({"top_k": 2.0}, "top_k is 2.0, but must be a whole number, 1 or more"),
        ({"seed": np.arange(2)}, "seed is array([0, 1]), but must be a whole number, 0 or more"),
        ({"logprobs": 21}, "logprobs is 21, but must be a whole number from 0 to 20"),
        ({"temperature": math.inf}, "temperature is inf, but must be 0 (greedy) or a positive number"),
        ({"top_p": 0}, "top_p is 0, but must be above 0 and at most 1"),
        ({"min_p": math.nan}, "min_p is nan, but must be a number from 0 to 1"),
        ({"presence_penalty": "1"}, "presence_penalty is '1', but must be a number from -2 to 2"),
        ({"logit_bias": {3: 101}}, "logit_bias[3] is 101, but must be a number from -100 to 100"),
        ({"logit_bias": {"3": 1}}, "a key of logit_bias is '3', but must be a whole number, 0 or more"),
        ({"json_schema": "{}"}, "json_schema is '{}', but must be a dict"),
        ({"grammar": b"a"}, "grammar is b'a', but must be a valid string"),
        ({"stop": [""]}, "stop is [''], but must be a text or a list of texts, none of them empty"),
    ],
)
def test_a_wrong_setting_is_named(settings, message):
    with pytest.raises(InputError, match=f"^{re.escape(message)}$"):
        SamplingParams.from_settings("generate", settings)


CALL = {"function": {"name": "f", "arguments": "[1]"}}
TOOL = {"function": {"name": "f"}}


@pytest.mark.parametrize(
    ("check", "given", "words"),
    [
        (conversation_of, [{"role": "user", "content": ""}, {"content": ""}], "has no messages[1].role"),
        (conversation_of, [{"role": "user", "thinking": 1}], "messages[0].thinking is 1"),
        (conversation_of, [{"role": "assistant", "tool_calls": [{}]}], "messages[0].tool_calls[0].function"),
        (conversation_of, [{"role": "assistant", "tool_calls": [CALL]}], "[1], but must be a JSON object"),
        (checked_tools, [{"function": {"name": "f", "parameters": 1}}], "tools[0].function.parameters is 1"),
        (checked_tools, TOOL, "but must be a valid list"),
        (checked_tools, (TOOL, TOOL), "the same name"),
    ],
)
def test_a_wrong_part_of_a_conversation_is_named(check, given, words):
    with pytest.raises(InputError, match=re.escape(words)):
        check(given)


@pytest.mark.parametrize("text", ["{", "[1]", json.dumps({"suppress_tokens": ["a"]})])
def test_damaged_sampling_settings_name_the_model(text, tmp_path):
    folder = ModelFolder(tmp_path, tmp_path / "model.onnx", 8, 8, frozenset())
    with pytest.raises(InputError, match=r" in .*model\.onnx is .*, but must be"):
        read_sampling(folder, {SAMPLING: text})


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("{", "settings in model.onnx is '{', but must be valid JSON"),
        ('{"longest": null}', "model.onnx has no settings.longest"),
        ('{"longest": 9, "prompts": {"query": 1}}', "settings.prompts.query in model.onnx is 1"),
    ],
)
def test_damaged_text_settings_name_the_model(text, words):
    with pytest.raises(InputError, match=re.escape(words)):
        checked(Json[TextSettings], text, "settings", "model.onnx")
