"""Turns a chat template into the fixed text that an encoder puts around its texts."""

from collections.abc import Mapping
from typing import Any

from catlass_ep._base.errors import InputError
from catlass_ep._base.progress import note
from catlass_ep._model.encoder_texts import DOCUMENT, PROMPT, QUERY, TEXT, TextTemplate
from catlass_ep._model.templates.sandbox import compile_template, render
from catlass_ep.export._checkpoint.sentence_settings import SentenceModel

# The text that Qwen3's rerankers were trained on. Many copies of them have it only in their model card.
_QWEN3_RERANKER = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the "
    'Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    f"<|im_start|>user\n<Instruct>: {PROMPT}\n<Query>: {QUERY}\n<Document>: {DOCUMENT}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>\n\n"
)
_QWEN3_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"


def text_template(
    model: SentenceModel, chat_template: Any, tokens: Mapping[str, Any], takes_pairs: bool
) -> TextTemplate | None:
    """None for a model without a template. ``tokens`` are its special tokens, by names such as bos_token."""
    roles = {"query": QUERY, "document": DOCUMENT} if takes_pairs else {"user": TEXT}
    sample = _ChatTemplate(model.name, chat_template, tokens) if chat_template else None
    if sample and sample.shows(roles):
        return TextTemplate(
            plain=sample.fixed_text(roles), with_prompt=sample.fixed_text({"system": PROMPT} | roles)
        )
    if takes_pairs and model.config.get("model_type") == "qwen3":
        note(f"{model.name} has no template for a query and a document, so it gets that of Qwen3-Reranker.")
        plain = _QWEN3_RERANKER.replace(PROMPT, _QWEN3_INSTRUCTION)
        return TextTemplate(plain=plain, with_prompt=_QWEN3_RERANKER)
    if sample:
        raise InputError(f"the chat template of {model.name} must show the roles {' and '.join(roles)}")
    return None


class _ChatTemplate:
    """Its methods take a placeholder for the message of each role."""

    def __init__(self, name: str, source: Any, tokens: Mapping[str, Any]) -> None:
        self._name = name
        self._source = source
        self._tokens = tokens

    def shows(self, roles: dict[str, str]) -> bool:
        rendered = self._render(roles)
        return all(placeholder in rendered for placeholder in roles.values())

    def fixed_text(self, roles: dict[str, str]) -> str:
        """The template's output with the placeholders in it. Any other texts must simply replace those."""
        rendered = self._render(roles)
        places = [rendered.find(placeholder) for placeholder in roles.values()]
        is_in_order = places == sorted(places) and all(rendered.count(x) == 1 for x in roles.values())
        others = {role: f" Another {role}.\n" for role in roles}
        expected = rendered
        for role, placeholder in roles.items():
            expected = expected.replace(placeholder, others[role])
        if not is_in_order or self._render(others) != expected:
            raise InputError(
                f"the chat template of {self._name} must show the messages of {', '.join(roles)} once each, "
                "in this order and unchanged"
            )
        return rendered

    def _render(self, roles: dict[str, str]) -> str:
        messages = [{"role": role, "content": content} for role, content in roles.items()]
        variables = {**self._tokens, "messages": messages, "add_generation_prompt": False}
        try:
            return render(compile_template(self._source), variables)
        except Exception as error:  # a template can raise whatever its expressions do
            raise InputError(f"the chat template of {self._name} failed: {error}") from None
