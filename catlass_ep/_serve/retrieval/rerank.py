"""/v1/rerank, as the clients of Cohere, Jina, vLLM and llama.cpp send and read it, or those of TEI."""

import uuid
from collections.abc import Generator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from catlass_ep._base.arrays import Array
from catlass_ep._base.validation import ListOf, must_be
from catlass_ep._engine.encoder_runner import best_first
from catlass_ep._serve.errors import Refusal
from catlass_ep._serve.json_text import Json, encode
from catlass_ep._serve.models import EncoderModel
from catlass_ep._serve.retrieval.encoding import Encoding, EncodingBody


def _text_of(document: Any) -> Any:
    return document.get("text") if isinstance(document, dict) else document


_Document = Annotated[str, BeforeValidator(_text_of), must_be("a text, or an object with the field text")]


class _Body(EncodingBody):
    query: str
    documents: ListOf[_Document] | None = None
    top_n: Annotated[int, Field(ge=0)] = 0  # 0 for all, as in vLLM
    return_documents: bool = True
    # Cohere's fields.
    max_tokens_per_doc: Annotated[int, Field(ge=1)] | None = None
    rank_fields: ListOf[Literal["text"]] | None = None
    priority: int = 0
    # TEI's.
    texts: ListOf[str] | None = None
    return_text: bool = False
    raw_scores: bool = False

    def may_truncate(self, by_default: bool) -> bool:
        return super().may_truncate(by_default or bool(self.max_tokens_per_doc))


class Reranking(Encoding):
    def __init__(self, model: EncoderModel, content: Json) -> None:
        self._body = body = _Body.read(content)
        super().__init__(model, body)
        if model.runner.gives_embeddings:
            raise Refusal(f"{model.name} gives embeddings, and scores no pairs; use /v1/embeddings", "model")
        if body.raw_scores:
            raise Refusal(
                "raw_scores is not implemented; a score has the model's own activation", "raw_scores"
            )
        body.only_one_of("documents", "texts")
        param = "documents" if body.texts is None else "texts"
        documents = body.documents if body.texts is None else body.texts
        if documents is None:
            raise Refusal("the request has no documents", param)
        self._documents = documents
        prompt = self._chosen_prompt(body)
        self._check_text("query", "query", body.query)
        self._check_texts(param, documents, repeated=len(body.query) + len(body.instruction or ""))
        truncation = body.wanted_truncation()._replace(document_tokens=body.max_tokens_per_doc)
        self._take_inputs(param, self._texts.pairs(body.query, documents, prompt, truncation))

    def reply(self) -> Generator[bytes, None, None]:
        scores = self._run()[:, 0]
        order = best_first(scores)[: self._body.top_n or None]
        if self._body.texts is not None:
            yield from encode([self._result_for_tei(index, scores) for index in order])
            return
        results = [self._result(index, scores) for index in order]
        reply = {"id": f"rerank-{uuid.uuid4().hex}", "object": "list", "model": self._model.name}
        yield from encode(reply | {"results": results, "usage": self._usage()})

    def _result(self, index: int, scores: Array) -> Json:
        document = {"document": {"text": self._documents[index]}} if self._body.return_documents else {}
        return {"index": index, "relevance_score": float(scores[index]), **document}

    def _result_for_tei(self, index: int, scores: Array) -> Json:
        text = {"text": self._documents[index]} if self._body.return_text else {}
        return {"index": index, "score": float(scores[index]), **text}
