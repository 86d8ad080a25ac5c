"""/v1/embeddings, with OpenAI's fields and those that other servers add."""

import base64
from collections.abc import Generator
from functools import partial
from typing import Annotated, Any, Literal

from pydantic import Field

from catlass_ep._base.arrays import Array
from catlass_ep._engine.encoder_runner import shortened, unit_length
from catlass_ep._model.encoder_texts import Prompt
from catlass_ep._serve.errors import Refusal
from catlass_ep._serve.json_text import Json, encode
from catlass_ep._serve.models import EncoderModel
from catlass_ep._serve.openai.bodies import TextsOrTokens, one_or_more
from catlass_ep._serve.retrieval.encoding import LONGEST_PROMPT, Encoding, EncodingBody, naming_field

_Dimensions = Annotated[int, Field(ge=1)]
_Format = Literal["float", "base64"]
_PromptChoice = Annotated[str, Field(max_length=LONGEST_PROMPT)]
# How clients say that a text is a query, or one to be searched.
_QUERIES = ("query", "search_query", "retrieval.query")
_DOCUMENTS = ("document", "passage", "search_document", "retrieval.passage")


class _Body(EncodingBody):
    input: TextsOrTokens
    encoding_format: _Format | None = None
    dimensions: _Dimensions | None = None
    # vLLM's and TEI's fields.
    normalize: bool = False
    add_special_tokens: bool = True
    # Voyage's.
    input_type: _PromptChoice | None = None
    output_dimension: _Dimensions | None = None
    output_dtype: Literal["float"] = "float"
    # Jina's.
    task: _PromptChoice | None = None
    normalized: bool = False
    embedding_type: _Format | None = None
    late_chunking: Literal[False] = False


class Embeddings(Encoding):
    def __init__(self, model: EncoderModel, content: Json) -> None:
        self._body = body = _Body.read(content)
        super().__init__(model, body)
        if not model.runner.gives_embeddings:
            raise Refusal(
                f"{model.name} scores pairs of texts, and gives no embeddings; use /v1/rerank", "model"
            )
        if not body.add_special_tokens:
            raise Refusal("add_special_tokens must be true, since the model needs them", "add_special_tokens")
        body.only_one_of("dimensions", "output_dimension")
        body.only_one_of("encoding_format", "embedding_type")
        self._dimensions = body.dimensions or body.output_dimension
        with naming_field("dimensions" if body.dimensions else "output_dimension"):
            model.runner.check_dimensions(self._dimensions)
        prompt = self._prompt()
        texts = _input_texts(body)
        self._check_texts("input", texts, repeated=len(body.instruction or ""))
        truncation = body.wanted_truncation()
        self._take_inputs("input", (self._texts.single(text, prompt, truncation) for text in texts))

    def reply(self) -> Generator[bytes, None, None]:
        vectors = shortened(self._run(), self._dimensions)
        if self._body.normalize or self._body.normalized:
            vectors = unit_length(vectors)
        data = [
            {"object": "embedding", "index": index, "embedding": partial(self._in_requested_format, vector)}
            for index, vector in enumerate(vectors)
        ]
        yield from encode({"object": "list", "data": data, "model": self._model.name, "usage": self._usage()})

    def _prompt(self) -> Prompt:
        body = self._body
        body.only_one_of("prompt_name", "instruction", "input_type", "task")
        use = body.input_type or body.task
        if not use:
            return self._chosen_prompt(body)
        if use in (*_QUERIES, *_DOCUMENTS):
            return self._texts.search_prompt("query" if use in _QUERIES else "document")
        param = "input_type" if body.input_type else "task"
        if use not in self._texts.prompt_names:
            choices = ", ".join(dict.fromkeys(["query", "document", *self._texts.prompt_names]))
            raise Refusal(f"{param} is {use!r:.60}; choose from {choices}", param)
        return self._texts.prompt(use)

    def _in_requested_format(self, vector: Array) -> Any:
        is_base64 = "base64" in (self._body.encoding_format, self._body.embedding_type)
        return base64.b64encode(vector.tobytes()).decode() if is_base64 else vector.tolist()


def _input_texts(body: _Body) -> list[str]:
    texts = one_or_more("input", body.input)
    if not isinstance(texts[0], str):
        raise Refusal(
            "input has token ids, but must have texts, since a client's ids are seldom those of this model's "
            "tokenizer; give LangChain's OpenAIEmbeddings check_embedding_ctx_length=False",
            "input",
        )
    return texts
