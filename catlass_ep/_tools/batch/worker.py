"""Turns records of a prompts file into results, in this process."""

import itertools
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from catlass_ep._adapters import open_adapter
from catlass_ep._base.errors import InputError
from catlass_ep._engine.params import SamplingParams
from catlass_ep._engine.request import Request
from catlass_ep._model.messages import opening_with
from catlass_ep._model.templates.choice import TemplateChoice
from catlass_ep._opening import open_engine
from catlass_ep._tools.batch.identity import identify
from catlass_ep._tools.batch.record import Record
from catlass_ep._tools.questions import encode_question

Result = dict[str, Any]

_RESULT_FIELDS = ("line", "key", "model", "text", "finish", "prompt_tokens", "token_ids", "error", "failure")


@dataclass(frozen=True)
class Job:
    model: Mapping[str, Any]  # the arguments of open_engine
    settings: Mapping[str, Any]  # those of a request, unless its record has its own
    use_template: bool
    template: TemplateChoice
    adapter: str | None = None
    image_folder: Path = Path()  # that of the prompts file


class _Started(NamedTuple):
    label: Result
    request: Request
    texts: list[str]


class Worker:
    def __init__(self, job: Job) -> None:
        self._job = job
        self.engine = open_engine(**job.model)
        self.engine.tokenizer.choose_template(job.template)
        settings = {**job.settings, **job.template.variables}
        if job.template.file:
            settings["chat_template"] = job.template.source
        self._adapter = open_adapter(self.engine, job.adapter)
        options = dict(job.model["options"])
        if self._adapter:
            # Answers with another adapter are those of another model.
            options["adapter"] = self._adapter.digest
        self.identity = identify(self.engine.folder, options, settings, job.use_template)
        # What is wrong for every record is said once.
        self.engine.tokenizer.encode("", job.use_template, job.settings["system"])
        SamplingParams.from_settings("a job", {key: x for key, x in job.settings.items() if key != "system"})

    def answer(self, records: Iterable[Record]) -> Generator[Result, None, None]:
        """In the order in which they finish. The result of a bad record has ``error``."""
        started: dict[int, _Started] = {}
        refused: list[Result] = []
        indices = itertools.count()

        def requests() -> Iterator[Request]:
            for record in records:
                try:
                    fields, further = record.fields()
                    request = self._request(fields)
                except InputError as error:
                    refused.append({"line": record.number, "error": str(error)})
                else:
                    label = {
                        "line": record.number,
                        **{_passed_on_as(name, further): value for name, value in further.items()},
                        "key": self._key_of(record, request),
                        "model": self.identity.model,
                    }
                    started[next(indices)] = _Started(label, request, [])
                    yield request

        with closing(self.engine.follow(requests(), keeps_going=True)) as pieces:
            for index, piece in pieces:
                started[index].texts.append(piece.text)
                if piece.token is None:
                    yield from refused
                    refused.clear()
                    yield _result(*started.pop(index))
        yield from refused

    def key_of(self, record: Record) -> str:
        """For a record that has a result already. Its images are read, since their files may have changed."""
        if self.engine.vision:
            with suppress(InputError):
                fields, _ = record.fields()
                images = fields["messages"].images if "messages" in fields else fields.get("image")
                if images:
                    return self._key_of(record, self._request(fields))
        return record.key(self.identity.settings)

    def _key_of(self, record: Record, request: Request) -> str:
        return record.key(self.identity.settings, [image.digest for image in request.inputs.images])

    def _request(self, fields: dict[str, Any]) -> Request:
        settings = {**self._job.settings, **fields}
        system = settings.pop("system")
        folder = self._job.image_folder
        if conversation := settings.pop("messages", None):
            messages = conversation.messages
            opening = [] if messages[0]["role"] == "system" else opening_with(system)
            ids, inputs = self.engine.encode_chat(replace(conversation, messages=opening + messages), folder)
        else:
            images = settings.pop("image", [])
            ids, inputs = encode_question(
                self.engine, settings.pop("prompt"), images, system, self._job.use_template, folder
            )
        params = SamplingParams.from_settings("a job", settings)
        return self.engine.request(ids, params, text=True, adapter=self._adapter, inputs=inputs)


def _passed_on_as(name: str, further: Mapping[str, Any]) -> str:
    """A further field keeps its name, unless a result has a field of that name itself."""
    if name in _RESULT_FIELDS:
        while name in further:
            name = f"input_{name}"
    return name


def _result(label: Result, request: Request, texts: list[str]) -> Result:
    if request.error:
        return {"line": label["line"], "error": str(request.error)}
    return label | {
        "text": "".join(texts),
        "finish": request.finish,
        "prompt_tokens": len(request.prompt),
        "token_ids": request.tokens,
    }
