import gc
import os
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:
    # The spinning threads of NumPy and torch would take the other worker's core.
    os.environ.setdefault("OMP_NUM_THREADS", "1")

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, settings
from models import SMOLLM_135M, save_tiny_llama
from replies import export_reasoning_model

import catlass_ep
from catlass_ep._cli.main import main
from catlass_ep._provider.plugin import describe

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    # Most examples are seeds, and a smaller seed is no simpler case.
    phases=[Phase.explicit, Phase.generate],
    max_examples=int(os.environ.get("CATLASS_TEST_EXAMPLES", "12")),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
# Emulation changes torch for the whole process, so `make test-ascend` runs these apart.
collect_ignore = ["ascend"]


@pytest.fixture(scope="session", autouse=True)
def sanitized_build_is_the_one_loaded():
    if build := os.environ.get("CATLASS_SANITIZED_BUILD"):
        mapped = Path("/proc/self/maps").read_text().splitlines()
        plugins = {Path(line.split(maxsplit=5)[5]) for line in mapped if line.endswith("/libcatlass_ep.so")}
        assert plugins == {Path(build).resolve() / "catlass_ep" / "libcatlass_ep.so"}


@pytest.fixture(params=describe()["isas"])
def isa(request):
    return request.param


@pytest.fixture(scope="module", autouse=True)
def quick_garbage_collection():
    """Each export collects garbage. Going through all objects of torch would take half a second."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CATLASS_EP_CACHE", str(tmp_path / "cache"))


@pytest.fixture(autouse=True)
def no_progress_lines(monkeypatch):
    """On a busy machine they would turn up in any test that reads stderr."""
    monkeypatch.setattr("catlass_ep._base.progress._SECONDS_TO_FIRST_LINE", 3600)


@pytest.fixture(scope="session")
def tiny_checkpoint(tmp_path_factory):
    return save_tiny_llama(tmp_path_factory.mktemp("tiny checkpoint"))


@pytest.fixture(scope="session")
def tiny_export(tiny_checkpoint, tmp_path_factory):
    return catlass_ep.export.export_llm(tiny_checkpoint, tmp_path_factory.mktemp("tiny export"))


@pytest.fixture(scope="session")
def tiny_adapters(tiny_checkpoint, tmp_path_factory):
    """Three for the tiny checkpoint, which differ in their ranks and targets."""
    from peft_adapters import three_adapters

    return three_adapters(tiny_checkpoint, tmp_path_factory)


@pytest.fixture(scope="session")
def paged_export(tiny_checkpoint, tmp_path_factory):
    return catlass_ep.export.export_llm(tiny_checkpoint, tmp_path_factory.mktemp("paged export"), paged=True)


@pytest.fixture(scope="session")
def reasoning_export(tmp_path_factory):
    return export_reasoning_model(tmp_path_factory)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def cli(capfd):
    """Runs the command in this process, and returns its status, stdout and stderr."""

    def run(*arguments):
        capfd.readouterr()
        return main([str(argument) for argument in arguments]), *capfd.readouterr()

    return run


@pytest.fixture(scope="session")
def smollm(tmp_path_factory):
    """Exports SmolLM2-135M once for each combination that a test asks for."""
    folders = {}

    def exported(quant, kv_cache=None):
        if (quant, kv_cache) not in folders:
            out = tmp_path_factory.mktemp(f"smollm-{quant}")
            folders[quant, kv_cache] = catlass_ep.export.export_llm(
                SMOLLM_135M, out, quant, kv_cache=kv_cache, method="rtn"
            )
        return folders[quant, kv_cache]

    return exported
