import pytest

from catlass_ep._engine.cache import CacheManager


@pytest.fixture
def steps(monkeypatch):
    """The spans of each run of a graph."""
    seen = []
    run = CacheManager.run

    def recorded(cache, spans, *rest):
        seen.append([span._replace(pages=list(span.pages)) for span in spans.values()])
        return run(cache, spans, *rest)

    monkeypatch.setattr(CacheManager, "run", recorded)
    return seen
