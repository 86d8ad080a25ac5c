"""Tokenizers with any template, calls that are hard to read, and a model that says what it is told to."""

import contextlib
import json
import re
from unittest import mock

import numpy as np
import tokenizers
from models import tiny_llama
from tokenizers import decoders, models, pre_tokenizers

from catlass_ep._engine.answer import Detokenizer
from catlass_ep._engine.constraint import CompiledGrammar, token_bytes
from catlass_ep._engine.sampling import Sampler
from catlass_ep._model.replies.reader import ReplyReader
from catlass_ep._model.tokenizer import Tokenizer
from catlass_ep.export import export_llm

END = "</s>"
# What real tokenizers hold as one token, as far as it can be told from a template.
TOKEN = re.compile(r"<[|\uff5c][^<>\s]*>|<[a-z_]+\|>|\[/?[A-Z_]{4,}\]|</?(?:think|tool_call)>")
REASONING_TEMPLATE = (
    "{% if tools %}{{ tools | map(attribute='function.name') | list }}<tool_call></tool_call>{% endif %}"
    "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.reasoning_content }}{{ m.content }}{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n<think>"
    "{{ '</think>' if enable_thinking is false }}{% endif %}"
)
STRING_ENDS = ["\n</parameter>\n", '<|"|>', "', ", '", ']


def tool(name, strict=None, **parameters):
    function = {"name": name, "description": "Does it", "parameters": {"type": "object", **parameters}}
    return {"type": "function", "function": function | ({} if strict is None else {"strict": strict})}


def call(name="weather", **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def said(text):
    return [{"role": "user", "content": text}]


def described(**schema):
    return {"description": "A value", **schema}


AWKWARD_TOOLS = [
    tool(
        "files.write-all_2",
        properties={
            "text": described(type="string"),
            "zip": described(type="string", nullable=True),
            "version": described(anyOf=[{"type": "string"}, {"type": "null"}]),
            "from": described(type="integer"),
            "max-size": described(type="number"),
            "on": described(type="boolean"),
            "note": described(type=["string", "null"]),
            "state": described(type="object"),
            "items": described(type="array", items={}),
        },
    ),
    tool("files", properties={}),
]
AWKWARD_ARGUMENTS = [
    {},
    {"text": "", "from": -3, "max-size": 1.5e-07, "on": False},
    {"text": "True", "zip": "90210", "version": "3.10", "note": None},
    {"text": 'a "quote", it\'s C:\\new\n\ttab é🦊 {[(,:=;\n'},
    {"text": "</tool_call> </parameter> </function> [TOOL_CALLS] <think> </think> ]) }"},
    {"text": "  padded  ", "note": '{"a": 1}'},
    {
        "state": {"on": True, "deep": {"a b": [1, None, {"c": "}]'"}], "none": {}}},
        "items": [[], "x", 2.5, False],
    },
]


def save_tokenizer(folder, template, tokens=(), **config):
    """One token for each byte, a few that span the parts of a call, and those that the template spells."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    merges = [('"', ","), ("Ġ", '"'), ('"', "}"), (">", "Ċ"), ("]", "}"), ("Ġ", "1"), ("1", ","), ("a", "a")]
    words = [*alphabet, *map("".join, merges)]
    built = tokenizers.Tokenizer(models.BPE({word: index for index, word in enumerate(words)}, merges))
    built.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    built.decoder = decoders.ByteLevel()
    sources = template if isinstance(template, str) else json.dumps(template)
    spelled = (token for token in TOKEN.findall(sources) if "'" not in token)
    built.add_special_tokens(list(dict.fromkeys(["<s>", END, *tokens, *spelled])))
    built.save(str(folder / "tokenizer.json"))
    config = {"bos_token": "<s>", "eos_token": END, "chat_template": template, **config}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return Tokenizer(folder)


def export_reasoning_model(tmp_path_factory):
    """A tiny model whose template has reasoning and tools, to be scripted."""
    checkpoint = tmp_path_factory.mktemp("reasoning model")
    ids = save_tokenizer(checkpoint, REASONING_TEMPLATE).added_ids
    model = tiny_llama(vocab_size=max(ids.values()) + 1, bos_token_id=ids["<s>"], eos_token_id=ids["</s>"])
    model.save_pretrained(checkpoint)
    return export_llm(checkpoint, tmp_path_factory.mktemp("export"), method="rtn")


def prompt_text(tokenizer, conversation):
    return tokenizer.decode(tokenizer.encode_chat(conversation), tokenizer.added_ids)


def read_in_pieces(plan, text, rng):
    """Cuts the text at random places. The deltas must add up to the whole reply."""
    reader = ReplyReader(plan)
    cuts = np.flatnonzero(rng.random(len(text)) < rng.choice([0.05, 0.3, 1])).tolist()
    deltas = [reader.add(text[start:end]) for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    deltas.append(reader.add("", last=True))
    assert "".join(delta.text for delta in deltas) == reader.text
    assert "".join(delta.reasoning for delta in deltas) == reader.reasoning
    parts = [part for delta in deltas for part in delta.calls]
    for call in reader.tool_calls:
        (first,) = (part for part in parts if part.id == call.id)
        streamed = "".join(part.arguments for part in parts if part.index == first.index)
        assert (first.name, json.loads(streamed)) == (call.name, call.arguments)
    return reader


def read_tokens(tokenizer, plan, ids):
    detokenizer = Detokenizer(tokenizer, [], tokenizer.special_tokens_in(plan.marker_spellings))
    reader = ReplyReader(plan)
    for token in ids:
        reader.add(detokenizer.add(token))
    reader.add(detokenizer.finish(), last=True)
    return reader


def compiled(tokenizer, plan):
    size = max(tokenizer.added_ids.values()) + 1
    return CompiledGrammar(token_bytes(tokenizer, size, tokenizer.stop_ids), plan, tokenizer.added_ids)


def is_allowed(constraint):
    return np.unpackbits(np.frombuffer(constraint.allowed(), np.uint8), bitorder="little")


def allows(tokenizer, grammar, text):
    constraint = grammar.constraint()
    for token in tokenizer.encode_continuation(text + END):
        if not is_allowed(constraint)[token]:
            return False
        constraint.add(token)
    return True


def random_reply(tokenizer, grammar, rng):
    """The tokens of a model that knows nothing, but likes to close what it has opened."""
    constraint = grammar.constraint()
    closers = [*tokenizer.added_ids.values(), *tokenizer.encode_continuation("\"'\n<}])")]
    likings = np.ones(max(closers) + 1)
    likings[closers] = 15
    spelling = []
    ids = []
    while len(ids) < 5000:
        weights = likings * is_allowed(constraint)[: len(likings)]
        # No random letters would ever spell what ends a string.
        if not spelling and rng.random() < 0.2:
            spelling = tokenizer.encode_continuation(rng.choice(STRING_ENDS))
        token = spelling.pop(0) if spelling else None
        if token is None or not weights[token]:
            spelling = []
            token = int(rng.choice(len(weights), p=weights / weights.sum()))
        if token in tokenizer.stop_ids:
            return ids
        constraint.add(token)
        ids.append(token)
    raise AssertionError("the reply has not ended")


@contextlib.contextmanager
def scripted(llm, text):
    """The model prefers the tokens of this text, and then its end token. A grammar may still overrule it."""
    script = iter(llm._engine.tokenizer.encode_continuation(text))
    end = llm._engine.tokenizer.added_ids[END]
    pick = Sampler.pick

    def preferring(sampler, logits):
        logits = logits.copy()
        logits[next(script, end)] += 1000
        return pick(sampler, logits)

    with mock.patch.object(Sampler, "pick", preferring):
        yield
