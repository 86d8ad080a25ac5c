"""The PyPTO kernels, on the real wheel. `make test-full` runs this."""

import json

import pytest
from models import assert_refused


@pytest.fixture(autouse=True)
def private_cache(pytestconfig, monkeypatch):
    """Shared, so that the interpreter is compiled once."""
    monkeypatch.setenv("CATLASS_EP_CACHE", str(pytestconfig.cache.mkdir("pypto")))


@pytest.mark.parametrize("tiles", [[], ["--tile", "m=64", "--tile", "n=32", "--tile", "k=32"]])
def test_kernels_pass_every_stage_and_a_wrong_golden_fails(cli, tiles):
    status, out, _ = cli("ascend", "kernels", *tiles, "--json")
    verdicts = json.loads(out)
    assert [verdict["op"] for verdict in verdicts] == ["QuantMatmul", "Attention", "AttentionPost"]
    for verdict in verdicts:
        assert verdict["failed"] == [] and verdict["checks"] > 12 and verdict["catches_wrong_golden"]
    assert status == 0


def test_a_tile_too_large_for_the_chip_fails(cli):
    status, out, _ = cli("ascend", "kernels", "QuantMatmul", "--tile", "m=512", "--tile", "n=512")
    assert status == 1 and "REFUSED by the pass" in out


def test_a_bad_tile_is_refused(cli):
    assert_refused(cli("ascend", "kernels", "--tile", "m=20"), "tile m is '20'", "multiple of 32")
