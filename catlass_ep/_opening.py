"""Opens an engine on whatever a user names: an exported folder, or a hub id, which is exported first."""

import os
from dataclasses import replace
from pathlib import Path

from catlass_ep._base.errors import InputError, check_count
from catlass_ep._base.progress import note
from catlass_ep._engine.engine import BATCH_SIZE, PREFIX_MB, Engine
from catlass_ep._engine.runners import open_runner
from catlass_ep._model.folder import cache_dir, is_graph_file, is_hub_id, is_our_export, open_folder, twin_of
from catlass_ep._provider.options import Options, checked_options

# Raised whenever the exporter gets better, so that a model in the cache is exported again.
_CACHE_VERSION = 4


def open_engine(
    folder_or_hub_id: str | os.PathLike[str],
    options: Options | None = None,
    threads: int | None = None,
    *,
    paged: bool = False,
    batch_size: int = BATCH_SIZE,
    pool_tokens: int | None = None,
    prefix_mb: int = PREFIX_MB,
) -> Engine:
    """The arguments are those of ``LLM``. They are checked before anything is downloaded."""
    checked = with_threads(options, threads)
    batch_size, prefix_mb = check_count("batch_size", batch_size), check_count("prefix_mb", prefix_mb, 0)
    if pool_tokens is not None:
        paged, pool_tokens = True, check_count("pool_tokens", pool_tokens)
    folder = open_folder(exported(folder_or_hub_id))
    # Kernels are chosen and tuned on model.onnx, which explain and compare show.
    chooses = any(key.startswith(("kernel.", "tuning_file")) for key in checked)
    is_tied_to_graph = chooses or checked.get("backend", "cpu") != "cpu"
    wants_pages = paged or not (is_tied_to_graph or is_graph_file(folder_or_hub_id))
    if wants_pages and is_our_export(folder.model) and (twin := twin_of(folder.model)).is_file():
        folder = replace(folder, model=twin)
    runner = open_runner(folder, checked)
    if not runner.states:
        raise InputError(
            f"{folder.model} has no cache; with optimum, export the task text-generation-with-past"
        )
    if paged and not runner.is_paged:
        raise InputError(f"{folder.path} has no pool of pages; export it again")
    return Engine(runner, batch_size, pool_tokens, prefix_mb)


def with_threads(options: Options | None, threads: int | None) -> dict[str, str]:
    return checked_options({**(options or {}), **({} if threads is None else {"threads": threads})})


def exported(folder_or_hub_id: str | os.PathLike[str]) -> Path:
    """The folder itself, or that of a hub model's export in the cache."""
    if is_graph_file(folder_or_hub_id) or not is_hub_id(folder_or_hub_id):
        return Path(folder_or_hub_id)
    hub_id = os.fspath(folder_or_hub_id)
    path = cache_dir() / f"{hub_id.replace('/', '--')}--default-v{_CACHE_VERSION}"
    if not (path / "model.onnx").is_file():
        # The only place where running a model needs the exporter.
        from catlass_ep.export import export_llm

        export_llm(hub_id, path)
        note(f"Exported {hub_id} to {path}; later runs start from there.")
    return path
