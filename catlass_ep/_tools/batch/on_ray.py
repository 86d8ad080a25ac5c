"""Spreads the records over Ray Data actors, each with a model of its own."""

import contextlib
import json
import logging
import os
import socket
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import astuple, replace
from typing import Any

from catlass_ep._base.errors import InputError
from catlass_ep._base.progress import note
from catlass_ep._tools.batch.identity import Identity
from catlass_ep._tools.batch.record import Record
from catlass_ep._tools.batch.worker import Job, Result, Worker

# An actor hands back this many batches' results at a time. More keep its batch fuller, but a kill costs more.
_BATCHES_IN_BLOCK = 4
_CONNECT_SECONDS = 10


class _Actor:
    def __init__(self, job: Job, identity: Identity) -> None:
        self._failure = ""
        try:
            self._worker = Worker(job)
            if self._worker.identity != identity:
                self._failure = f"its {job.model['folder_or_hub_id']} is another export than this machine's"
        except (InputError, OSError) as error:
            # Raised here, it would only make Ray start the actor again.
            self._failure = str(error)

    def __call__(self, block: Mapping[str, Any]) -> dict[str, list[str]]:
        # Rows travel as JSON, so that Arrow need not hold ragged fields.
        records = [Record(*fields) for row in block["item"] for fields in json.loads(row)]
        results = [{"failure": self._failure}] if self._failure else self._worker.answer(records)
        return {"item": [json.dumps(result) for result in results]}


@contextlib.contextmanager
def _cluster(address: str) -> Iterator[Any]:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    is_local = address == "local"
    if is_local:
        # On every system, this makes a Ray of its own listen on loopback alone.
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    try:
        import ray.data
    except ImportError as error:
        raise InputError(f"--ray needs {error.name}: install catlass-ep[ray]") from None
    try:
        host, _, port = address.rpartition("://")[2].rpartition(":")
        if port.isdecimal():
            # Ray itself would keep trying for minutes.
            socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
        ray.init(
            address,
            logging_level=logging.CRITICAL,
            log_to_driver=False,
            include_dashboard=False if is_local else None,
            # Workers on another cluster do not inherit this process's environment.
            runtime_env={"env_vars": {"ORT_DISABLE_TELEMETRY": os.environ.get("ORT_DISABLE_TELEMETRY", "1")}},
        )
    except (OSError, OverflowError, ValueError, RuntimeError) as error:
        raise InputError(f"cannot reach Ray at '{address}': {str(error).splitlines()[0]}") from None
    try:
        logging.getLogger("ray.data").setLevel(logging.CRITICAL)
        ray.data.DataContext.get_current().enable_progress_bars = False
        yield ray
    except ray.exceptions.RayError as error:
        raise InputError(f"the job failed on Ray: {str(error).strip().splitlines()[-1]}") from None
    finally:
        ray.shutdown()


def answer_on_ray(
    address: str, job: Job, identity: Identity, records: Sequence[Record]
) -> Generator[Result, None, None]:
    """Each actor takes the option ``threads`` of CPUs, or else as many as the smallest node has."""
    with _cluster(address or os.environ.get("RAY_ADDRESS") or "local") as ray:
        cpus = [int(node["Resources"].get("CPU", 0)) for node in ray.nodes() if node["Alive"]]
        threads = int(job.model["options"].get("threads", min(filter(None, cpus), default=1)))
        actors = min(sum(count // threads for count in cpus), len(records))
        if not actors:
            raise InputError(
                f"an actor needs {threads} CPUs, but Ray's largest node has {max(cpus, default=0)}"
            )
        hosts = sorted({node["NodeManagerAddress"] for node in ray.nodes() if node["Alive"]})
        note(f"Ray: up to {actors} actor(s) of {threads} thread(s) on {', '.join(hosts)}")
        size = min(_BATCHES_IN_BLOCK * job.model["batch_size"], -(-len(records) // actors))
        blocks = [
            json.dumps(list(map(astuple, records[first : first + size])))
            for first in range(0, len(records), size)
        ]
        answered = ray.data.from_items(blocks, override_num_blocks=len(blocks)).map_batches(
            _Actor,
            fn_constructor_args=(replace(job, model={**job.model, "threads": threads}), identity),
            compute=ray.data.ActorPoolStrategy(size=min(actors, len(blocks))),
            num_cpus=threads,
            batch_size=None,
        )
        for block in answered.iter_batches(batch_size=None, prefetch_batches=0):
            for result in map(json.loads, block["item"]):
                if "failure" in result:
                    raise InputError(f"a Ray actor cannot run the job: {result['failure']}")
                yield result
