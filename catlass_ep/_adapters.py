"""Opens a LoRA adapter for an engine: reads PEFT's files, and fits the updates to the export's nodes."""

import functools
import os
import re
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np
from pydantic import Json

from catlass_ep._base.arrays import Array, bfloat16
from catlass_ep._base.errors import InputError
from catlass_ep._base.progress import note
from catlass_ep._base.validation import checked
from catlass_ep._engine.engine import Engine
from catlass_ep._engine.lora import Lora, NodeUpdate, PartUpdate
from catlass_ep._model.folder import model_file, names_hub_model
from catlass_ep._model.graph_names import LORA_SITES
from catlass_ep._model.lora_sites import LoraSites, NodeSite
from catlass_ep._model.tokenizer_files import read_templates
from catlass_ep._provider.plugin import describe
from catlass_ep._provider.session import is_on_cpu, node_records

if TYPE_CHECKING:
    from catlass_ep.export._checkpoint.lora.unmerged import Factors, UnmergedAdapter

# A folder or a hub id. None stands for the model as it is.
AdapterSource = str | os.PathLike[str] | None

_MAX_KEPT = 32
# What a copy of a model adds to its name when it has the same weights in another form.
_FORM = re.compile(r"^meta-|([-_.](unsloth|bnb|[48]bit|int[48]|bf16|fp16|fp8|awq|gptq|gguf|hf))+$")


class CheckedAdapter(NamedTuple):
    folder: Path  # opening this needs no network
    bytes: int  # the memory that it takes once it is open


def open_adapter(engine: Engine, source: AdapterSource) -> Lora | None:
    if source is None:
        return None
    sites = read_sites(engine.folder.model, engine.session.get_modelmeta().custom_metadata_map)
    adapter = _read_adapter(source)
    with _naming_damaged_sites(engine.folder.model):
        updates = _updates(adapter, sites, engine.folder.path)
        isa = _isa_of_our_kernels(engine, [update.node for update in updates])
        lora = Lora(updates, isa, adapter.changes_vision)
    _note_what_is_not_used(adapter, engine)
    return lora


def check_adapter(model: Path, source: str) -> CheckedAdapter:
    """Downloads an adapter, and checks that it fits a model which is not open."""
    # Imported late, because that module loads onnx, which running a model does not otherwise need.
    from catlass_ep._base.graph_files import load_graph

    graph = model_file(model)
    sites = read_sites(graph, {entry.key: entry.value for entry in load_graph(str(graph)).metadata_props})
    adapter = _read_adapter(source)
    with _naming_damaged_sites(graph):
        arrays = [array for update in _updates(adapter, sites, model) for array in update.arrays()]
    return CheckedAdapter(adapter.folder, sum(array.nbytes for array in arrays))


def read_sites(graph: Path, metadata: Mapping[str, str]) -> LoraSites:
    if LORA_SITES not in metadata:
        raise InputError(
            f"{graph} takes no adapters; that needs a new export of ours, opened by its folder's name"
        )
    sites: LoraSites = checked(Json[LoraSites], metadata[LORA_SITES], LORA_SITES, str(graph))
    return sites


def _read_adapter(source: str | os.PathLike[str]) -> "UnmergedAdapter":
    # Imported late, because the exporter's packages load slowly. They load neither torch nor transformers.
    from catlass_ep.export._checkpoint.lora.unmerged import UnmergedAdapter

    return UnmergedAdapter(source)


@contextmanager
def _naming_damaged_sites(graph: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (IndexError, ValueError) as error:
        raise InputError(f"{LORA_SITES} in {graph} is damaged: {error}") from None


def _updates(adapter: "UnmergedAdapter", sites: LoraSites, model: Path) -> list[NodeUpdate]:
    _check_base(adapter, sites.base)
    targets = adapter.targets
    if missing := targets - {weight.source for site in sites.nodes for weight in site.weights}:
        raise adapter.needs_merging(
            f"changes '{min(missing)}', which is no plain linear layer of {model}",
            "check that it is for this model, and if so ",
        )
    changed = [site for site in sites.nodes if any(weight.source in targets for weight in site.weights)]
    return [_fitted(adapter, site) for site in changed]


def _note_what_is_not_used(adapter: "UnmergedAdapter", engine: Engine) -> None:
    if adapter.unknown_settings:
        note(f"Not used from the config of the adapter {adapter.name}: {', '.join(adapter.unknown_settings)}")
    template = read_templates(adapter.folder).get("default")
    if template and template != engine.tokenizer.template_sources.get("default"):
        note(
            f"The adapter {adapter.name} comes with another chat template than the model's, which is used. "
            "To use the adapter's, give it to --chat-template, or merge the adapter with catlass-ep export."
        )


def _check_base(adapter: "UnmergedAdapter", base: str) -> None:
    """Models of one architecture have the same shapes, so only their names tell them apart."""

    def plain(hub_id: str) -> str:
        return _FORM.sub("", hub_id.rpartition("/")[2].lower())

    if base and names_hub_model(adapter.base) and plain(adapter.base) != plain(base):
        raise InputError(
            f"the adapter {adapter.name} was trained on {adapter.base}, but this model is {base}; "
            "open that model, or, to use the adapter anyway, remove base_model_name_or_path from its config"
        )


def _isa_of_our_kernels(engine: Engine, nodes: Sequence[str]) -> str:
    """The instruction set that the nodes run on. Any kernel but ours would ignore the adapter."""
    if not is_on_cpu(engine.session):
        raise InputError(
            "an adapter needs backend=cpu; for another back end, export the adapter, which merges it"
        )
    op = next(op for op in describe()["ops"] if op["type"] == "QuantLinear")
    ours = {kernel["name"] for kernel in op["kernels"]}
    records = {record.name: record for record in node_records(engine.session) if record.op_type == op["type"]}
    for node in nodes:
        # A tuning file's choices read like gemv@1,basic@512.
        choices = records[node].kernel.split(",") if node in records else [""]
        if not {choice.partition("@")[0] for choice in choices} <= ours:
            raise InputError(f"an adapter needs one of our kernels for the node '{node}'; remove its rule")
    return records[nodes[0]].isa


def _fitted(adapter: "UnmergedAdapter", site: NodeSite) -> NodeUpdate:
    """Stacks the first factors of a node's weights, so that one product serves them all."""
    sources = dict.fromkeys(weight.source for weight in site.weights if weight.source in adapter.targets)
    factors = {source: adapter.factors(source) for source in sources}
    parts = list(_parts(adapter.name, site, factors))
    down = site.fit_columns(np.concatenate([pair.down for pair in factors.values()]))
    if not site.is_quantized:
        return NodeUpdate(site.node, down.shape[1], down, None, parts)
    # Decoding is bound by the bytes that it reads. These types lose far less than the model's own weights do.
    narrow = [part if part.up is None else part._replace(up=part.up.astype(bfloat16())) for part in parts]
    return NodeUpdate(site.node, down.shape[1], *_in_8_bits(down), narrow)


def _parts(name: str, site: NodeSite, factors: "dict[str, Factors]") -> Iterator[PartUpdate]:
    ranks = [len(pair.down) for pair in factors.values()]
    first_ranks = {source: sum(ranks[:index]) for index, source in enumerate(factors)}
    for weight in site.weights:
        if weight.source not in factors:
            yield PartUpdate()
            continue
        down, up = factors[weight.source]
        shape = (len(up), down.shape[1])
        if shape != weight.shape:
            raise InputError(
                f"the adapter {name} is for another model: its '{weight.source}' has shape {list(shape)}, "
                f"but this model's has {list(weight.shape)}"
            )
        yield PartUpdate(first_ranks[weight.source], weight.fit_rows(up))


def _in_8_bits(matrix: Array) -> tuple[Array, Array]:
    """Codes and scales. An export's own scales are fp16, whose range a small update would leave."""
    from catlass_ep.custom_ops._formats.integers import Integers
    from catlass_ep.export._quantize.schemes import round_to_nearest

    sizes = np.abs(matrix).max(axis=1, keepdims=True)
    weight = round_to_nearest("an adapter", matrix / np.where(sizes == 0, 1, sizes), Integers(8))
    return weight.values, weight.scales * sizes


class AdapterCache:
    """Keeps the adapters that were used last. One whose folder has changed is read again."""

    def __init__(self, engine: Engine) -> None:
        self._open = functools.lru_cache(_MAX_KEPT)(lambda source, _version: open_adapter(engine, source))

    def get(self, source: object) -> Lora | None:
        if source is None:
            return None
        if not isinstance(source, str | os.PathLike):
            raise InputError(f"adapter is a {type(source).__name__}, but must be a folder or a hub id")
        return self._open(cast(Hashable, source), _version_of(source))

    def get_each(self, sources: object, count: int) -> list[Lora | None]:
        """For ``count`` prompts, from one source or from a list with one for each."""
        if not isinstance(sources, list | tuple):
            return [self.get(sources)] * count
        if len(sources) != count:
            raise InputError(f"adapter lists {len(sources)} adapters, but there are {count} prompts")
        # The call holds each of its adapters once, even if the cache has no room for all.
        opened: dict[str, Lora | None] = {}
        for source in sources:
            if repr(source) not in opened:
                opened[repr(source)] = self.get(source)
        return [opened[repr(source)] for source in sources]


def _version_of(source: str | os.PathLike[str]) -> tuple[tuple[int, ...], ...]:
    """Changes whenever an adapter's files do. Empty for a hub id."""
    if not os.path.isdir(source):
        return ()
    with os.scandir(source) as entries:
        files = [entry.stat() for entry in entries if entry.name.startswith("adapter_") and entry.is_file()]
    return tuple(sorted((file.st_ino, file.st_size, file.st_mtime_ns, file.st_ctime_ns) for file in files))
