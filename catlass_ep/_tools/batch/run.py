"""Runs the job, and reports on it."""

import contextlib
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from catlass_ep._base.progress import Meter, note
from catlass_ep._tools.batch.on_ray import answer_on_ray
from catlass_ep._tools.batch.prompts import read_records
from catlass_ep._tools.batch.record import Record
from catlass_ep._tools.batch.results import ResultFile, encoded
from catlass_ep._tools.batch.worker import Job, Worker


def run_job(job: Job, prompts: Path, output: Path | None, ray_address: str | None) -> int:
    """Returns the number of bad lines. Without ``output``, results go to stdout."""
    records = read_records(prompts)
    worker = Worker(job)
    identity = worker.identity
    if not worker.engine.is_paged:
        note("This model answers one prompt at a time; a new export of ours is several times as fast.")
    with contextlib.ExitStack() as stack:
        write = _print
        if output:
            file = stack.enter_context(_resumed(output, records, worker))
            records, write = [record for record in records if record.number not in file.done], file.add
            if file.done:
                note(f"{output} has {len(file.done)} results already; {len(records)} lines are left.")
        results = (
            worker.answer(records)
            if ray_address is None or not records
            else answer_on_ray(ray_address, job, identity, records)
        )
        # Under Ray this frees the model, which has served to check the job.
        del worker
        start, bad, tokens = time.perf_counter(), 0, 0
        # A bar would garble results that go to the same terminal.
        with Meter(bar=bool(output) or not sys.stdout.isatty()) as meter, contextlib.closing(results):
            meter.begin("Answering", 1)
            for result in results:
                if "error" in result:
                    bad += 1
                    note(f"catlass-ep: {prompts}, line {result['line']}: {result['error']}")
                else:
                    write(result)
                    tokens += len(result["token_ids"])
                meter.advance(1 / len(records))
    rate = tokens / (time.perf_counter() - start)
    note(
        f"{len(records) - bad} answers, {tokens} tokens at {rate:.1f} tokens/s"
        + f"; bad lines: {bad}" * bool(bad)
    )
    return bad


def _resumed(output: Path, records: list[Record], worker: Worker) -> ResultFile:
    by_line = {record.number: record for record in records}
    return ResultFile(
        output, lambda line: worker.key_of(by_line[line]) if line in by_line else None, worker.identity.model
    )


def _print(result: Mapping[str, Any]) -> None:
    sys.stdout.buffer.write(encoded(result))
    sys.stdout.buffer.flush()
