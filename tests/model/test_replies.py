"""Reading a reply as it comes, and the grammar that holds it to the model's own form."""

import enum
import json
import pathlib
from dataclasses import replace
from typing import Literal

import jsonschema
import numpy as np
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st
from replies import (
    AWKWARD_ARGUMENTS,
    AWKWARD_TOOLS,
    TOKEN,
    allows,
    compiled,
    random_reply,
    read_in_pieces,
    read_tokens,
    save_tokenizer,
)

from catlass_ep import InputError
from catlass_ep._engine.params import SamplingParams
from catlass_ep._engine.sampling import Sampler
from catlass_ep._model.replies.formats import CALL_FORMATS, HERMES, REPLY_FORMATS, ReplyFormat
from catlass_ep._model.replies.plan import ReplyPlan, Tool
from catlass_ep._model.replies.reader import ReplyReader
from catlass_ep._model.replies.writer import write_calls

THINK = next(reply for reply in REPLY_FORMATS if reply.signature == "</think>")
TAGS = next(calls for calls in CALL_FORMATS if "<function=" in calls.opening.text)
GEMMA = next(calls for calls in CALL_FORMATS if calls.syntax.is_recursive)
TOOLS = {"f": Tool({"properties": {"a": {"type": "string"}, "n": {"type": "integer"}}})}
CALL = '{"name": "f", "arguments": {"a": "x: 1", "n": 2}}'
ARGUMENTS = '{"a": "x: 1", "n": 2}'
BARE = CALL.replace("arguments", "parameters")
HARMONY = "<|channel|>analysis<|message|>hm<|end|><|start|>assistant"
each_format = pytest.mark.parametrize("calls", CALL_FORMATS, ids=range(len(CALL_FORMATS)))


def plan_for(calls, tools=TOOLS, **settings):
    reply = next((reply for reply in REPLY_FORMATS if reply.signature == calls.signature), THINK)
    return ReplyPlan(replace(reply, calls=calls), tools=tools, **settings)


def with_opening(opening, syntax_opening="{"):
    found = (calls for calls in CALL_FORMATS if calls.opening.text.startswith(opening))
    return next(calls for calls in found if calls.syntax.opening == syntax_opening)


def calls_of(reader):
    return [{"name": name, "arguments": arguments} for _, name, arguments in reader.tool_calls]


@pytest.mark.parametrize(
    ("calls", "reply", "count"),
    [
        (HERMES, f"<think>\nhm\n</think>\n\nSure.\n<tool_call>\n{CALL}\n</tool_call>", 1),
        (HERMES, f"Sure.<tool_call>{CALL}</tool_call>\n</tool_call>{CALL}</tool_call>", 2),
        (HERMES, f'Sure.<tool_call>{{"arguments": {ARGUMENTS}, "name": "f"}}</tool_call>', 1),
        (HERMES, f'Sure.<tool_call>{{"name": "f", "arguments": {json.dumps(ARGUMENTS)}}}', 1),
        (HERMES, "Sure.<tool_call>{'name': 'f', 'arguments': {'a': 'x: \\x31', 'n': 2,}\n</tool_call>", 1),
        (
            TAGS,
            "Sure.<tool_call><function=f><parameter=a>x: 1</parameter><parameter=n>2</parameter></function>",
            1,
        ),
        (with_opening("[TOOL_CALLS]"), "Sure." + f"[TOOL_CALLS]f[CALL_ID]a1[ARGS]{ARGUMENTS}" * 2, 2),
        (with_opening("<|tool_call|>"), f"Sure.<|tool_call|> {CALL}<|/tool_call|>", 1),
        (
            with_opening("<|tool_call_start|>", "("),
            'Sure.<|tool_call_start|>[f(a="""x: 1""", n = 2)]<|tool_call_end|>',
            1,
        ),
        (GEMMA, 'Sure.<|tool_call>call:f{a:<|"|>x: 1<|"|>,n:2}<tool_call|>', 1),
        (CALL_FORMATS[-1], f" {BARE}; {BARE};{BARE}", 3),
        (CALL_FORMATS[-1], json.dumps({"type": "function"} | json.loads(BARE), indent=4), 1),
        (HERMES, f'Sure.<tool_call>{CALL[:-1]}, "id": 1}}\n</tool_call>', 1),
        *(
            (
                with_opening("<|channel|>"),
                f"{HARMONY}<|channel|>commentary<|message|>Sure.<|end|><|start|>assistant{head}<|message|>{ARGUMENTS}",
                1,
            )
            for head in (
                "<|channel|>commentary to=functions.f <|constrain|>json",
                "<|channel|>commentary to=functions.f<|constrain|>json",
                " to=functions.f<|channel|>commentary json",
            )
        ),
    ],
)
def test_the_ways_in_which_models_vary_a_call(calls, reply, count, rng):
    for _ in range(5):
        reader = read_in_pieces(plan_for(calls), reply, rng)
        assert (reader.text, reader.reasoning) == ("Sure." * ("Sure." in reply), "hm" * ("hm" in reply))
        assert calls_of(reader) == [json.loads(CALL)] * count


@pytest.mark.parametrize("reply", REPLY_FORMATS, ids=lambda reply: reply.signature)
def test_reasoning_is_kept_apart_and_a_stop_string_ends_only_the_answer(reply, rng):
    thought = f"{reply.reasoning_opening.text}\nOne. Two.\n{reply.reasoning_closing.text}"
    reader = read_in_pieces(ReplyPlan(reply, stop=(".",)), f"{thought}{reply.answer_opening}Three. Four", rng)
    assert (reader.reasoning, reader.text, reader.is_over) == ("One. Two.", "Three", True)


def test_a_marker_inside_an_answer_is_text(rng):
    assert read_in_pieces(ReplyPlan(THINK), text := "Write <think> first.", rng).text == text
    assert read_in_pieces(plan_for(CALL_FORMATS[-1]), text := f"Send {BARE} to it", rng).text == text
    assert read_in_pieces(ReplyPlan(THINK, grammar=""), "<think>a</think>\n\n  b", rng).text == "  b"
    answer = json.dumps({"name": "f", "note": f"<tool_call>{CALL}"})
    for calls in (HERMES, CALL_FORMATS[-1]):
        reader = read_in_pieces(plan_for(calls, json_schema={}), answer, rng)
        assert (reader.text, reader.tool_calls) == (answer, [])


@each_format
def test_what_is_written_is_read_back(calls, rng):
    tools = {each["function"]["name"]: Tool(each["function"]["parameters"]) for each in AWKWARD_TOOLS}
    functions = [{"name": "files.write-all_2", "arguments": arguments} for arguments in AWKWARD_ARGUMENTS]
    functions.append({"name": "files", "arguments": {}})
    reader = read_in_pieces(plan_for(calls, tools), write_calls(calls, functions), rng)
    assert (calls_of(reader), reader.text) == (functions, "")


def test_python_calls_may_hold_json_constants(rng):
    plan = plan_for(with_opening("<|tool_call_start|>", "("), {"lamp": Tool({})})
    reader = read_in_pieces(plan, '<|tool_call_start|>[lamp(state={"on": true}, at=(1, None))]', rng)
    assert reader.tool_calls[0].arguments == {"state": {"on": True}, "at": [1, None]}


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "90210", "90210"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "3.10", "3.10"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "None", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "true", "true"),
        ({"$ref": "#/$defs/zip"}, "90210", "90210"),
        ({"allOf": [{"enum": ["1", "2"]}]}, "1", "1"),
        ({"type": ["string", "array"]}, "7", "7"),
        ({"type": ["string", "array"]}, "[7]", [7]),
        *(({"type": ["string", "number"]}, text, text) for text in ("3.10", "007", "+49", "1_000")),
        ({"type": ["string", "integer"]}, "2.5", "2.5"),
        ({"type": ["string", "integer"]}, "2", 2),
        ({"enum": ["None", "Some", None]}, "None", "None"),
        ({"type": "number"}, "3.10", 3.1),
        ({"type": "integer"}, "seven", "seven"),
        ({}, "7", 7),
        ({}, '"7"', '"7"'),
    ],
)
def test_in_tags_a_value_has_the_type_of_its_whole_schema(schema, text, value, rng):
    tools = {"f": Tool({"properties": {"a>b": schema}, "$defs": {"zip": {"type": "string"}}})}
    reply = write_calls(TAGS, [{"name": "f", "arguments": {"a>b": text}}])
    assert read_in_pieces(plan_for(TAGS, tools), reply, rng).tool_calls[0].arguments == {"a>b": value}


@each_format
def test_arguments_stream(calls):
    reply = write_calls(calls, [{"name": "f", "arguments": {"a": "word " * 9 + "END"}}])
    reader = ReplyReader(plan_for(calls))
    parts = [part for letter in reply.partition("END")[0] for part in reader.add(letter).calls]
    assert parts[0].name == "f" and all(part.arguments for part in parts[1:])
    assert "".join(part.arguments for part in parts) == '{"a": "' + "word " * 9


@pytest.mark.parametrize(
    "body", ['{"name": "g"}', "f(a=1)", CALL[:-9], CALL.replace("2", "1e999"), CALL.replace("2", "[" * 999)]
)
def test_a_broken_call_stays_text_and_its_deltas_are_no_json(body, rng):
    text = f"<tool_call>{body}</tool_call> Done."
    reader = read_in_pieces(plan_for(HERMES), text, rng)
    assert (reader.text, reader.tool_calls) == (text, [])
    reader = ReplyReader(plan_for(HERMES))
    with pytest.raises(json.JSONDecodeError):
        json.loads("".join(part.arguments for letter in text for part in reader.add(letter).calls))


@given(st.data())
def test_a_damaged_reply_is_read_alike_in_any_pieces(data):
    for calls in CALL_FORMATS:
        text = write_calls(calls, [{"name": "f", "arguments": AWKWARD_ARGUMENTS[index]} for index in (3, 6)])
        start = data.draw(st.integers(0, len(text)))
        text = text[:start] + data.draw(st.text("\\\"'{[<u1 \n", max_size=2)) + text[start + 2 :]
        whole, by_letters = ReplyReader(plan_for(calls)), ReplyReader(plan_for(calls))
        whole.add(text, last=True)
        for letter in text:
            by_letters.add(letter)
        by_letters.add("", last=True)
        assert (whole.text, calls_of(whole)) == (by_letters.text, calls_of(by_letters))


def tokenizer_for(plan, folder, has_tokens=True):
    spelled = " ".join([*plan.marker_spellings, plan.format.answer_opening])
    return save_tokenizer(folder, "", TOKEN.findall(spelled) if has_tokens else [])


class Color(enum.Enum):
    RED = "red"
    READ = "read"
    BLUE = "blue"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    kittens: list["Cat"] = pydantic.Field([], max_length=1)


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]


class Record(pydantic.BaseModel):
    path: pathlib.Path
    tags: set[Color] = pydantic.Field(min_length=2)
    digits: set[pydantic.conint(ge=-2, le=11)] = pydantic.Field(min_length=12)
    data: bytes
    id: pydantic.UUID4
    counts: dict[Color, bool]
    pet: Cat | Dog = pydantic.Field(discriminator="kind")
    pair: tuple[bool, Literal["x"]]
    word: str | None = pydantic.Field(None, min_length=1, max_length=3)


def assert_is_record(value):
    jsonschema.validate(value, Record.model_json_schema())
    Record.model_validate_json(json.dumps(value))


def test_pydantics_types_are_enforced_in_an_answer(tmp_path, rng):
    plan = ReplyPlan(json_schema=Record.model_json_schema())
    tokenizer = tokenizer_for(plan, tmp_path)
    grammar = compiled(tokenizer, plan)
    for _ in range(10):
        assert_is_record(json.loads(tokenizer.decode(random_reply(tokenizer, grammar, rng))))


def test_forced_tokens_are_picked_and_asking_for_them_changes_nothing(tmp_path, rng):
    plan = ReplyPlan(json_schema=Record.model_json_schema())
    tokenizer = tokenizer_for(plan, tmp_path)
    grammar = compiled(tokenizer, plan)
    reply = [*random_reply(tokenizer, grammar, rng), *tokenizer.stop_ids]
    asked = Sampler(SamplingParams(), constraint=grammar.constraint())
    unasked = Sampler(SamplingParams(), constraint=grammar.constraint())
    size = max(tokenizer.added_ids.values()) + 1
    longest = 0
    for index, token in enumerate(reply):
        logits = np.eye(1, size, token, np.float32)[0]
        if index % 2:
            asked.likeliest(logits, 0, 1)
        forced = asked.forced_tokens()
        assert forced == reply[index : index + len(forced)]
        assert asked.likeliest(logits, 0, size) == unasked.likeliest(logits, 0, size)
        assert asked.pick(logits) == unasked.pick(logits) == token
        longest = max(longest, len(forced))
    assert longest > 3
    assert Sampler(SamplingParams()).forced_tokens() == []


@each_format
@pytest.mark.parametrize("has_tokens", [True, False], ids=["tokens", "text"])
def test_a_forced_call_follows_its_schema_in_the_models_own_form(calls, has_tokens, tmp_path, rng):
    tools = {"save": Tool(Record.model_json_schema(), is_strict=True)}
    plan = plan_for(calls, tools, must_call=True, may_reason=False, is_parallel=False)
    tokenizer = tokenizer_for(plan, tmp_path, has_tokens)
    grammar = compiled(tokenizer, plan)
    for _ in range(2):
        ids = random_reply(tokenizer, grammar, rng)
        assert tokenizer.decode(ids, tokenizer.added_ids).startswith(calls.opening.text)
        reader = read_tokens(tokenizer, plan, ids)
        assert reader.text == ""
        (call,) = reader.tool_calls
        assert_is_record(call.arguments)


@each_format
@pytest.mark.parametrize("has_tokens", [True, False], ids=["tokens", "text"])
def test_what_each_grammar_allows_after_the_reasoning(calls, has_tokens, tmp_path):
    tools = {"f": Tool({"properties": {"n": {"type": "integer"}}, "required": ["n"]}, is_strict=True)}
    plan = plan_for(calls, tools)
    tokenizer = tokenizer_for(plan, tmp_path, has_tokens)
    reply = plan.format
    thought = f"{reply.reasoning_opening.text}a < b.\n{reply.reasoning_closing.text}"
    endings = {
        "text": reply.answer_opening + '{"name": "Bob", "type": 1} <b>',
        "json": reply.answer_opening + '{"name": "f", "age": 41}',
        "list": reply.answer_opening + "[true]",
        "call": write_calls(calls, [{"name": "f", "arguments": {"n": 1}}]),
        "wrong call": write_calls(calls, [{"name": "f", "arguments": {"n": True}}]),
        "other call": write_calls(calls, [{"name": "g", "arguments": {"n": 1}}]),
    }
    for changes, expected in [
        ({}, ["text", "json", "list", "call"]),
        ({"json_schema": {"type": "object"}}, ["json", "call"]),
        ({"grammar": 'root ::= "[true]"'}, ["list", "call"]),
        ({"must_call": True}, ["call"]),
        ({"tools": {}, "withholds_tools": True}, ["text", "json", "list"]),
        ({"tools": {"f": Tool({})}, "json_schema": {"type": "object"}}, ["json", "call", "wrong call"]),
    ]:
        grammar = compiled(tokenizer, replace(plan, **changes))
        for start in ("", thought):
            allowed = [name for name in endings if allows(tokenizer, grammar, start + endings[name])]
            # Bare JSON is also an answer, and is then read as a call only if its tool may be called.
            may_be_answer = calls.is_bare and ("json_schema" in changes or "withholds_tools" in changes)
            assert allowed == (
                sorted({*expected, *list(endings)[3:]}, key=list(endings).index)
                if may_be_answer
                else expected
            )
    opened = compiled(tokenizer, replace(plan, must_call=True, starts_in_reasoning=True))
    assert allows(tokenizer, opened, thought.removeprefix(reply.reasoning_opening.text) + endings["call"])
    assert not allows(tokenizer, opened, endings["call"])
    with_preamble = allows(tokenizer, compiled(tokenizer, plan), f"Sure.\n{endings['call']}")
    assert with_preamble or reply.answer_opening


@pytest.mark.parametrize("tokens", [(), ("<tool_call>", "</tool_call>")])
def test_a_new_line_after_a_call_forces_no_further_call(tokens, tmp_path):
    tokenizer = save_tokenizer(tmp_path, "", tokens)
    grammar = compiled(tokenizer, plan_for(HERMES, must_call=True))
    one = f"<tool_call>\n{CALL}\n</tool_call>"
    assert all(allows(tokenizer, grammar, text) for text in (one, f"{one}\n", f"{one}\n{one}\n"))
    assert not allows(tokenizer, grammar, f"{one}\nDone.")


@pytest.mark.parametrize(
    ("settings", "good", "bad"),
    [
        ({"grammar": r"root ::= [\u0400-\u04FF]+ [\u005D\U0001F98A] [\\u]"}, "Жук🦊u", "abc]u"),
        ({"json_schema": {"items": {"type": "string"}, "uniqueItems": True}}, '["a", "aa"]', '["aa", "aa"]'),
        ({"json_schema": {"items": {"type": "integer"}, "uniqueItems": True}}, "[1, 11, 2]", "[1, 11, 1]"),
        (
            {"json_schema": {"items": {"type": "integer", "maximum": 99}, "uniqueItems": True}},
            "[4, 47, 0]",
            "[0, 0]",
        ),
        ({"json_schema": {"uniqueItems": True}}, '[{"é": [1]}, {"é": [2]}]', '[{"é": [1]}, {"é": [1]}]'),
        ({"json_schema": {"propertyNames": {"pattern": "^a"}}}, '{"ab": 1}', '{"ba": 1}'),
        (
            {"json_schema": {"properties": {f"p{index}": {"type": "integer"} for index in range(550)}}},
            '{"p1": 1, "p549": 2}',
            '{"p1": 1, "p549": "2"}',
        ),
    ],
)
def test_schemas_and_grammars_that_llguidance_alone_refuses(settings, good, bad, tmp_path):
    tokenizer = save_tokenizer(tmp_path, "")
    grammar = compiled(tokenizer, ReplyPlan(**settings))
    assert allows(tokenizer, grammar, good) and not allows(tokenizer, grammar, bad)


@pytest.mark.parametrize(
    ("calls", "schema", "words"),
    [
        (
            None,
            {"not": {"type": "string"}, "x-guidance": {"lenient": True}},
            'json_schema cannot be used.*"not"',
        ),
        (None, {"type": "string", "format": "colour"}, "format: colour"),
        (HERMES, {"properties": {"a": {"contains": {}}}}, "the tool 'f'.*contains"),
        (GEMMA, {"properties": {"a": {"minProperties": 1}}}, "the tool 'f'.*minProperties"),
        (TAGS, {"properties": {"a": {"format": "regex"}}}, "the tool 'f'.*format"),
    ],
)
def test_a_keyword_that_cannot_be_enforced_is_named(calls, schema, words, tmp_path):
    plan = (
        plan_for(calls, {"f": Tool(schema, True)}) if calls else ReplyPlan(ReplyFormat(), json_schema=schema)
    )
    with pytest.raises(InputError, match=words) as refusal:
        compiled(tokenizer_for(plan, tmp_path), plan)
    assert len(str(refusal.value)) < 200


@pytest.mark.parametrize(
    "calls", [HERMES, TAGS, GEMMA, *CALL_FORMATS[2:5]], ids=lambda calls: calls.signature
)
@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "string", "minLength": 3, "maxLength": 2000}, "<b>\n" * 20, "ab"),
        ({"type": "string", "minLength": 3, "maxLength": 2000}, "abc", "a"),
        ({"type": "string", "minLength": 1, "maxLength": 2000}, "<p>", ""),
        ({"type": "string", "minLength": 200}, "a" * 200, "a" * 199),
        ({"type": "string", "pattern": "^[a-z]+$", "maxLength": 255}, "a" * 99, "A"),
        ({"type": "string", "maxLength": 100}, "a" * 100, "a" * 101),
        ({"type": "string", "pattern": r"^[\w-.]+$"}, "a-b.c", "a b"),
        ({"type": "string", "format": "duration"}, "P1DT2H", "PT"),
        ({"type": "string", "format": "ipv6"}, "fe80::1", "fe80:::1"),
        ({"type": "string", "format": "ipvanyaddress"}, "10.0.0.1", "10.0.0"),
        ({"type": "integer", "nullable": True}, None, 1.5),
        ({"type": "array", "items": [{"type": "integer"}, {"type": "null"}]}, [1, None], [None, 1]),
        (
            {"propertyNames": {"type": "string"}, "additionalProperties": {"const": 1}, "type": "object"},
            {"New York": 1},
            {"a": 2},
        ),
    ],
)
def test_schemas_of_zod_pydantic_and_openapi_in_each_syntax(calls, schema, good, bad, tmp_path):
    plan = plan_for(calls, {"f": Tool({"properties": {"a": schema}}, True)}, must_call=True)
    tokenizer = tokenizer_for(plan, tmp_path)
    grammar = compiled(tokenizer, plan)
    texts = [write_calls(calls, [{"name": "f", "arguments": {"a": value}}]) for value in (good, bad)]
    if calls.syntax.quote == "'":
        texts = [
            write_calls(CALL_FORMATS[2], [{"name": "f", "arguments": {"a": value}}]) for value in (good, bad)
        ]
    assert [allows(tokenizer, grammar, text) for text in texts] == [True, False]
    assert read_tokens(tokenizer, plan, tokenizer.encode_continuation(texts[0])).tool_calls[0].arguments == {
        "a": good
    }
