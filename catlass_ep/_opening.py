"""Opens an engine on whatever a user names: an exported folder, a GGUF file, or a hub id."""

import os
from dataclasses import replace
from pathlib import Path

from catlass_ep._base.cache import is_linked_entry
from catlass_ep._base.errors import InputError, check_count
from catlass_ep._engine.engine import BATCH_SIZE, PREFIX_MB, Engine
from catlass_ep._engine.guesser import open_guesser
from catlass_ep._engine.runners import Runner, open_runner
from catlass_ep._engine.saved_prompts.folder import PROMPT_CACHE_MB, PromptFolder
from catlass_ep._engine.saved_prompts.store import open_store
from catlass_ep._export_cache import DEFAULT_RECIPE, Recipe, cached_export, linked_entry, linked_file
from catlass_ep._model.folder import (
    FURTHER_TOKENS_GRAPH,
    ModelFolder,
    is_graph_file,
    is_hub_repository,
    open_folder,
)
from catlass_ep._model.gguf_files import find_gguf
from catlass_ep._model.graph_names import HIDDEN_STATES
from catlass_ep._model.tokenizer_files import read_tokenizer
from catlass_ep._provider.backends import python_backend
from catlass_ep._provider.options import Options, checked_options
from catlass_ep._provider.session import is_on_cpu

_DRAFT_OPTIONS = ("threads", "isa", "pool", "backend")


def open_engine(
    folder_or_hub_id: str | os.PathLike[str],
    options: Options | None = None,
    threads: int | None = None,
    *,
    paged: bool = False,
    batch_size: int = BATCH_SIZE,
    pool_tokens: int | None = None,
    prefix_mb: int = PREFIX_MB,
    draft: str | os.PathLike[str] | None = None,
    recipe: Recipe = DEFAULT_RECIPE,
    prompt_cache: str | os.PathLike[str] | None = None,
    prompt_cache_mb: int = PROMPT_CACHE_MB,
) -> Engine:
    """The arguments are those of ``LLM``, and how to export hub ids. All are checked before any download."""
    checked = with_threads(options, threads)
    batch_size = check_count("batch_size", batch_size)
    prefix_mb = check_count("prefix_mb", prefix_mb, 0)
    if pool_tokens is not None:
        paged = True
        pool_tokens = check_count("pool_tokens", pool_tokens)
    if not isinstance(draft, str | os.PathLike | None):
        raise InputError(f"draft is a {type(draft).__name__}, but must be a folder or a hub id")
    prompt_folder = open_prompt_folder(prompt_cache, prompt_cache_mb)
    runner = _open_decoder(folder_or_hub_id, recipe, checked)
    if paged and not runner.is_paged:
        remedy = "name its folder instead" if is_graph_file(folder_or_hub_id) else "export it again"
        raise InputError(f"{folder_or_hub_id} has no pool of pages; {remedy}")
    drafting = (
        _open_further_tokens(runner, checked)
        if draft is None
        else _open_draft(draft, recipe, runner, checked)
    )
    guesser = open_guesser(runner, checked) if is_on_cpu(runner.session) else None
    prompt_store = open_store(prompt_folder, runner, checked) if prompt_folder else None
    return Engine(runner, batch_size, pool_tokens, prefix_mb, drafting, guesser, prompt_store)


def open_prompt_folder(parent: str | os.PathLike[str] | None, size_mb: int) -> PromptFolder | None:
    size_mb = check_count("prompt_cache_mb", size_mb)
    if parent is None:
        return None
    if not isinstance(parent, str | os.PathLike) or not os.fspath(parent):
        raise InputError(f"prompt_cache is {parent!r}, but must be a folder")
    return PromptFolder(Path(parent), size_mb * 10**6)


def _open_decoder(source: str | os.PathLike[str], recipe: Recipe, options: dict[str, str]) -> Runner:
    folder = open_folder(exported(source, recipe))
    runner = open_runner(folder, options)
    if not runner.states:
        raise InputError(
            f"{folder.model} has no cache; with optimum, export the task text-generation-with-past"
        )
    if backend := python_backend(options):
        runner.device_binder = backend.device_binder(runner)
    return runner


def _open_draft(
    source: str | os.PathLike[str], recipe: Recipe, model: Runner, options: dict[str, str]
) -> Runner:
    if not model.can_check_guesses:
        raise InputError(
            f"a draft needs logits for several positions, but {model.folder.model} gives only the last"
        )
    draft = _open_decoder(source, recipe, _for_draft(options))
    if problem := _token_mismatch(model.folder, draft.folder):
        raise InputError(f"the draft {source} needs the tokenizer of {model.folder.path}, but {problem}")
    return draft


def _open_further_tokens(model: Runner, options: dict[str, str]) -> Runner | None:
    """The model's own layer for further tokens, which is its draft unless the user names another."""
    graph = model.folder.path / FURTHER_TOKENS_GRAPH
    if not graph.is_file() or HIDDEN_STATES not in model.output_widths or not is_on_cpu(model.session):
        return None
    return open_runner(replace(model.folder, model=graph), _for_draft(options))


def _for_draft(options: dict[str, str]) -> dict[str, str]:
    """Rules and tuning files are about the model's own nodes."""
    return {key: value for key, value in options.items() if key in _DRAFT_OPTIONS}


def _token_mismatch(model: ModelFolder, draft: ModelFolder) -> str:
    """How the two tokenizers differ, or an empty string."""
    paths = model.path, draft.path
    if all((path / "tokenizer.json").is_file() for path in paths):
        verified, drafted = (read_tokenizer(path).get_vocab(with_added_tokens=False) for path in paths)
        differing = min((text for text, _ in verified.items() ^ drafted.items()), default="")
        return f"they differ in the token {differing!r}" if differing else ""
    if model.vocabulary != draft.vocabulary:
        return f"the model has {model.vocabulary} tokens, and the draft {draft.vocabulary}"
    return ""


def with_threads(options: Options | None, threads: int | None) -> dict[str, str]:
    return checked_options({**(options or {}), **({} if threads is None else {"threads": threads})})


def gguf_entry(source: str | os.PathLike[str]) -> Path | None:
    """None unless the source is a GGUF file, one on the hub, or the cache's entry for one."""
    # The file may have changed since an entry's path was handed out, so the entry is checked again.
    file = linked_file(Path(source)) if is_linked_entry(Path(source)) else find_gguf(source)
    return None if file is None else linked_entry(file).absolute()


def exported(folder_or_hub_id: str | os.PathLike[str], recipe: Recipe = DEFAULT_RECIPE) -> Path:
    """The folder itself, or the cache's entry for a GGUF file or for a hub model."""
    if entry := gguf_entry(folder_or_hub_id):
        return entry
    is_remote = is_hub_repository(folder_or_hub_id)
    path = cached_export(os.fspath(folder_or_hub_id), recipe) if is_remote else Path(folder_or_hub_id)
    # The program may change its working folder while the model is open.
    return path.absolute()
