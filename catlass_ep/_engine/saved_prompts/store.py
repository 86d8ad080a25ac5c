"""One model's view of a folder of saved prompts."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import onnxruntime as ort

from catlass_ep._base.data_hash import file_hash
from catlass_ep._base.errors import InputError
from catlass_ep._engine.runners import Runner
from catlass_ep._engine.saved_prompts.folder import PromptFolder
from catlass_ep._model.digest import model_digest
from catlass_ep._provider.library import get_library_path
from catlass_ep._provider.plugin import describe
from catlass_ep._provider.session import configured_option, is_on_cpu, node_records
from catlass_ep._provider.version import __version__


class PromptStore(NamedTuple):
    folder: PromptFolder
    model: str  # a hash of all that decides a cache's bits, apart from the request


def open_store(folder: PromptFolder, runner: Runner, options: Mapping[str, str]) -> PromptStore:
    model = runner.folder.model
    if not runner.is_paged:
        raise InputError(f"prompt_cache needs a graph with pages, as our exports have, but {model} has none")
    if not is_on_cpu(runner.session):
        raise InputError("prompt_cache needs backend=cpu")
    return PromptStore(folder, _identity(runner, options))


def _identity(runner: Runner, options: Mapping[str, str]) -> str:
    nodes = node_records(runner.session)
    if own := [node for node in nodes if node.compute == "user"]:
        raise InputError(
            f"prompt_cache cannot go with the kernel '{own[0].kernel}', "
            "since nothing would show that a kernel of your own has changed"
        )
    # The default kernels give the same bits on any number of threads, but others, such as splitk, do not.
    chooses_kernels = "tuning_file" in options or any(node.rule for node in nodes)
    facts = [
        model_digest(runner.folder, options),
        configured_option(runner.session.get_session_options(), "threads") if chooses_kernels else "",
        [__version__, file_hash(Path(get_library_path())), ort.__version__],
        [describe()["cpu"], describe()["isas"]],
    ]
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()
