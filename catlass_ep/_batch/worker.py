"""Turns lines of a prompts file into results, in this process."""

import hashlib
import json
from collections.abc import Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from catlass_ep._batch.prompts import Line
from catlass_ep._errors import InputError
from catlass_ep._llm import LLM
from catlass_ep._model_folder import ModelFolder
from catlass_ep._request import Request

Result = dict[str, Any]

# Of the graph and of the weights: enough to tell one export from another.
_HASHED_BYTES = 4 << 20


@dataclass(frozen=True)
class Job:
    model: Mapping[str, Any]  # the arguments of LLM
    settings: Mapping[str, Any]  # those of a request, unless its line has its own
    use_template: bool


def model_digest(folder: ModelFolder) -> str:
    digest = hashlib.sha256()
    for path in (folder.model, folder.model.with_name(f"{folder.model.name}.data")):
        if path.is_file():
            with path.open("rb") as file:
                digest.update(file.read(_HASHED_BYTES))
    return digest.hexdigest()


def job_digest(job: Job, folder: ModelFolder) -> str:
    """Of all that decides the answers, which the batch, the pool and the threads do not."""
    return json.dumps([model_digest(folder), dict(job.settings), job.use_template], sort_keys=True)


class Worker:
    def __init__(self, job: Job) -> None:
        self._job = job
        self.llm = LLM(**job.model)
        self.digest = job_digest(job, self.llm._folder)
        # What is wrong for every line is said once.
        self.llm._tokenizer.encode("", job.use_template, job.settings["system"])
        self.llm._request([0], **{key: value for key, value in job.settings.items() if key != "system"})

    def answer(self, lines: Iterable[Line]) -> Generator[Result, None, None]:
        """In the order in which they finish. The result of a bad line has ``error``."""
        started: dict[Request, Result] = {}
        refused: list[Result] = []

        def requests() -> Iterator[Request]:
            for line in lines:
                try:
                    fields = line.fields()
                    label = {"id": fields.pop("id")} if "id" in fields else {}
                    request = self._request(fields)
                except InputError as error:
                    refused.append({"line": line.number, "error": str(error)})
                else:
                    started[request] = {"line": line.number, **label, "key": line.key(self.digest)}
                    yield request

        for request in self.llm._complete(requests()):
            yield from refused
            refused.clear()
            yield _result(started.pop(request), request)
        yield from refused

    def _request(self, fields: dict[str, Any]) -> Request:
        settings = {**self._job.settings, **fields}
        system, tokenizer = settings.pop("system"), self.llm._tokenizer
        if messages := settings.pop("messages", None):
            is_missing = system is not None and messages[0]["role"] != "system"
            ids = tokenizer.encode_chat([{"role": "system", "content": system}] * is_missing + messages)
        else:
            ids = tokenizer.encode(settings.pop("prompt"), self._job.use_template, system)
        request = self.llm._request(ids, **settings)
        self.llm._check_fits_pool(request)
        return request


def _result(label: Result, request: Request) -> Result:
    if request.error:
        return {"line": label["line"], "error": str(request.error)}
    assert request.answer is not None
    return label | {
        "text": request.answer.take(last=True),
        "finish": "stop" if request.stopped else "length",
        "prompt_tokens": len(request.prompt),
        "token_ids": request.tokens,
    }
