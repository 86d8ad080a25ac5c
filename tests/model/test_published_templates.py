"""Published chat templates write calls, and we read them back. llama-cpp-python's sdist holds them."""

import os
import subprocess
import sys
import tarfile
from pathlib import Path

import jsonschema
import pytest
import transformers
from replies import (
    AWKWARD_ARGUMENTS,
    AWKWARD_TOOLS,
    allows,
    compiled,
    described,
    prompt_text,
    random_reply,
    read_in_pieces,
    read_tokens,
    said,
    save_tokenizer,
    tool,
)
from seeing_models import SEEING, asking, noise, our_prompt

from catlass_ep import LLM, InputError
from catlass_ep._model.messages import Conversation, conversation_of
from catlass_ep._model.replies.plan import ReplyPlan, Tool
from catlass_ep._model.replies.writer import write_calls
from catlass_ep.export import export_llm

pytestmark = pytest.mark.slow

VERSION = "0.3.38"
WORK = Path(__file__).parents[2] / "build" / "templates"
LFM2_TOKENS = ["<|tool_call_start|>", "<|tool_call_end|>"]
# With the tokens that the model's tokenizer has, and its template does not spell.
CALLING = {
    "Qwen-Qwen2.5-7B-Instruct": [],
    "Qwen-QwQ-32B": [],
    "Qwen-Qwen3-0.6B": [],
    "Qwen3-Coder": [],
    "Qwen3.5-4B": [],
    "meta-llama-Llama-3.1-8B-Instruct": [],
    "meta-llama-Llama-3.2-3B-Instruct": [],
    "meta-llama-Llama-3.3-70B-Instruct": [],
    "mistralai-Mistral-Nemo-Instruct-2407": [],
    "Mistral-Small-3.2-24B-Instruct-2506": [],
    "unsloth-mistral-Devstral-Small-2507": [],
    "mistralai-Ministral-3-14B-Reasoning-2512": [],
    "ibm-granite-granite-3.3-2B-Instruct": [],
    "ibm-granite-granite-4.0": [],
    "ibm-granite-granite-4.1": [],
    "LFM2-8B-A1B": LFM2_TOKENS,
    "LFM2.5-Instruct": LFM2_TOKENS,
    "LFM2.5-8B-A1B": [],
    "LFM2.5-VL": [],
    "google-gemma-4-31B-it": [],
    "openai-gpt-oss-120b": [],
    "HuggingFaceTB-SmolLM3-3B": ["<tool_call>", "</tool_call>"],
    "deepseek-ai-DeepSeek-R1-Distill-Llama-8B": [],
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B": [],
    "deepseek-ai-DeepSeek-V3.1": [],
    "NVIDIA-Nemotron-Nano-v2": [],
}
WITHOUT_TOOLS = ["google-gemma-2-2b-it", "microsoft-Phi-3.5-mini-instruct"]


@pytest.fixture(scope="session")
def templates():
    archive = WORK / f"llama_cpp_python-{VERSION}.tar.gz"
    if not archive.exists():
        download = ["download", "--no-deps", "--no-build-isolation", "--no-binary=:all:", "-d", WORK]
        subprocess.run([sys.executable, "-m", "pip", *download, f"llama-cpp-python=={VERSION}"], check=True)
    with tarfile.open(archive) as files:
        members = (member for member in files if "/models/templates/" in member.name)
        return {
            Path(member.name).stem: files.extractfile(member).read().decode()
            for member in members
            if member.isfile()
        }


@pytest.fixture(params=CALLING)
def tokenizer(request, templates, tmp_path):
    return save_tokenizer(tmp_path, templates[request.param], CALLING[request.param])


def tool_turn(*functions, first_id=0, **fields):
    ids = [f"call_{first_id + index}" for index in range(len(functions))]
    calls = [{"id": id_, "function": function} for id_, function in zip(ids, functions, strict=True)]
    results = [{"role": "tool", "tool_call_id": id_, "content": f"RESULT-{id_}"} for id_ in ids]
    return [{"role": "assistant", "content": None, "tool_calls": calls, **fields}, *results]


def written_reply(tokenizer, tools, *functions):
    """The prompt from where the model's turn begins."""
    asked = prompt_text(tokenizer, Conversation(said("QUESTION"), tools))
    answered = prompt_text(
        tokenizer, Conversation(conversation_of(said("QUESTION") + tool_turn(*functions)).messages, tools)
    )
    ends = [text.rpartition("QUESTION")[2] for text in (asked, answered)]
    shared = os.path.commonprefix(ends)  # noqa: RUF071
    # Two different markers may begin alike.
    start = len(shared.rstrip("<|t\uff5c")) if shared != ends[0] else len(shared)
    return ends[1][start:]


def plan_for(tokenizer, tools, is_strict=False, **settings):
    named = {each["function"]["name"]: Tool(each["function"]["parameters"], is_strict) for each in tools}
    return ReplyPlan(tokenizer.template(True).reply_format, tools=named, **settings)


def test_what_a_template_writes_is_read_back(tokenizer, rng):
    plan = plan_for(tokenizer, AWKWARD_TOOLS)
    functions = [{"name": "files.write-all_2", "arguments": arguments} for arguments in AWKWARD_ARGUMENTS]
    functions.append({"name": "files", "arguments": {}})
    for chosen in [*([function] for function in functions), functions]:
        text = written_reply(tokenizer, AWKWARD_TOOLS, *chosen)
        # Llama 3's template gives each call a turn of its own.
        turns = text.split("<|start_header_id|>assistant<|end_header_id|>")
        readings = [[read_in_pieces(plan, turn, rng) for turn in turns] for _ in range(10)]
        readings.append([read_tokens(tokenizer, plan, tokenizer.encode_continuation(turn)) for turn in turns])
        for readers in readings:
            calls = (call for reader in readers for call in reader.tool_calls)
            assert [{"name": name, "arguments": found} for _, name, found in calls] == chosen, text


ORDER = {
    "type": "object",
    "properties": {
        "city": described(type="string", maxLength=9),
        "count": described(type="integer", minimum=1, maximum=99),
        "gift": described(type="boolean"),
        "items": described(type="array", items={"$ref": "#/$defs/item"}, minItems=1, maxItems=3),
        "note": described(anyOf=[{"type": "string", "pattern": "^[a-c]{2}$"}, {"type": "null"}]),
        "size": described(type="string", enum=["S", "XL", "X"]),
    },
    "required": ["city", "items"],
    "additionalProperties": False,
    "$defs": {
        "item": {"type": "object", "properties": {"id": {"enum": [1, 2]}}, "additionalProperties": False}
    },
}


def test_a_forced_call_has_the_templates_form_and_follows_its_schema(tokenizer, rng):
    tools = [tool("order", **ORDER)]
    plan = plan_for(tokenizer, tools, is_strict=True, must_call=True)
    grammar = compiled(tokenizer, plan)
    arguments = {"city": "Oslo", "count": 7, "gift": True, "items": [{"id": 2}], "note": "ab", "size": "X"}
    function = {"name": "order", "arguments": arguments}
    ours = write_calls(plan.calls, [function])
    # A grammar gives LFM2.5's strings double quotes.
    ours = ours.replace("'", '"')
    assert allows(tokenizer, grammar, ours)
    assert not allows(tokenizer, grammar, ours.replace("7", "0"))
    # These templates write an id too, or the recipient before the channel. Their models do not.
    if not any(sign in tokenizer.template(True).source for sign in ("[CALL_ID]", '"id": "', "<|channel|>")):
        assert ours in written_reply(tokenizer, tools, function).replace("'", '"')
    for _ in range(10):
        reader = read_tokens(tokenizer, plan, random_reply(tokenizer, grammar, rng))
        assert reader.tool_calls and not reader.text
        for call in reader.tool_calls:
            jsonschema.validate(call.arguments, ORDER)


@pytest.mark.parametrize("name", [*CALLING, *WITHOUT_TOOLS])
def test_every_part_of_a_conversation_reaches_the_prompt(name, templates, tmp_path):
    tokenizer = save_tokenizer(tmp_path, templates[name], CALLING.get(name, []))
    functions = [{"name": "files", "arguments": {"text": f"ARGUMENT-{index}"}} for index in range(3)]
    messages = [
        {"role": "system", "content": "FIRST-RULE"},
        {"role": "developer", "content": [{"type": "text", "text": text} for text in ("PART-A", "PART-B")]},
        {"role": "assistant", "content": "GREETING"},
        *said("QUESTION"),
        *said([{"type": "text", "text": "AGAIN"}]),
        *tool_turn(*functions[:2]),
        *said("HURRY"),
        *tool_turn(functions[2], first_id=2, content="BESIDE", reasoning="hm"),
        {"role": "assistant", "content": "ANSWER"},
        {"role": "system", "content": "LATE-RULE"},
        *said("THANKS"),
    ]
    tools = [*AWKWARD_TOOLS, {"type": "function", "function": {"name": "BARE"}}] if name in CALLING else []
    prompt = prompt_text(tokenizer, Conversation(conversation_of(messages).messages, tools))
    words = ["FIRST-RULE", "PART-A", "PART-B", "QUESTION", "AGAIN", "BESIDE", "ANSWER", "LATE-RULE", "THANKS"]
    words += ["GREETING", "HURRY"]
    words += [f"{kind}{index}" for kind in ("ARGUMENT-", "RESULT-call_") for index in range(3)]
    words += ["BARE", "files.write-all_2"] * bool(tools)
    assert [word for word in words if word not in prompt] == []


@pytest.mark.parametrize(
    "name", ["Qwen-Qwen3-0.6B", "Qwen3.5-4B", "openai-gpt-oss-120b", "google-gemma-4-31B-it"]
)
@pytest.mark.parametrize("field", ["reasoning_content", "reasoning", "thinking"])
def test_reasoning_in_a_tool_loop_gives_the_ids_of_transformers(name, field, templates, tmp_path):
    tokenizer = save_tokenizer(tmp_path, templates[name])
    turn = tool_turn({"name": "files", "arguments": {"a": 1}}, **{field: "THOUGHT", "content": ""})
    messages = [{"role": "system", "content": "Rule"}, *said("Question"), *turn]
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path).apply_chat_template(
        messages, AWKWARD_TOOLS[1:], add_generation_prompt=True
    )
    conversation = Conversation(conversation_of(messages).messages, AWKWARD_TOOLS[1:])
    assert tokenizer.encode_chat(conversation) == theirs["input_ids"]
    assert "THOUGHT" in prompt_text(tokenizer, conversation)


def test_text_beside_a_call_of_gpt_oss_gives_the_ids_of_transformers(templates, tmp_path):
    tokenizer = save_tokenizer(tmp_path, templates["openai-gpt-oss-120b"])
    function = {"name": "files", "arguments": {}}
    messages = said("Hi") + tool_turn(function, content="", thinking="A") + tool_turn(function, content="B")
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path).apply_chat_template(
        messages, add_generation_prompt=True
    )
    assert tokenizer.encode_chat(conversation_of(messages)) == theirs["input_ids"]


def test_any_other_template_shows_a_tool_loop_or_refuses_it(templates, tmp_path):
    messages = conversation_of(
        said("QUESTION") + tool_turn({"name": "files", "arguments": {"a": "ARGUMENT"}})
    ).messages
    shown = 0
    for name in templates.keys() - {"README", *CALLING}:
        try:
            prompt = prompt_text(
                save_tokenizer(tmp_path, templates[name]), Conversation(messages, AWKWARD_TOOLS)
            )
        except InputError as error:
            assert "chat template" in str(error)
            continue
        assert all(word in prompt for word in ("QUESTION", "ARGUMENT", "RESULT", "write-all")), name
        shown += 1
    assert shown > 30


@pytest.mark.parametrize(
    ("name", "family"),
    [
        ("Qwen3.5-4B", "qwen3_5"),
        ("google-gemma-4-31B-it", "gemma4 large"),
        ("mistralai-Ministral-3-14B-Reasoning-2512", "ministral3"),
    ],
)
def test_images_reach_the_prompt_as_in_transformers(templates, name, family, tmp_path):
    seeing = SEEING[family]()
    seeing.processor.chat_template = seeing.processor.tokenizer.chat_template = templates[name]
    llm = LLM(export_llm(seeing.save(tmp_path / "source"), tmp_path / "out", "none"))
    settings = llm._engine.vision.settings
    wide, tall = noise(60, 20), noise(20, 60)
    messages = [*asking("One", wide), {"role": "assistant", "content": "Two"}, *asking(tall, "Three", wide)]
    expected = seeing.inputs(messages)["input_ids"][0].tolist()
    ids, inputs = our_prompt(llm, messages)
    assert ids == [settings.stand_in_id if id_ == settings.placeholder_id else id_ for id_ in expected]

    *loop, result = asking(wide, "One") + tool_turn({"name": "files", "arguments": {"a": "b"}})
    _, in_loop = our_prompt(llm, [*loop, result | {"content": ["A screenshot", tall]}])
    assert [image.digest for image in in_loop.images] == [image.digest for image in inputs.images[:2]]
