import pytest

from catlass_ep._engine.cache import Cache


@pytest.fixture
def steps(monkeypatch):
    """The spans of each run of a graph."""
    seen = []
    run = Cache.run

    def recorded(cache, spans, *rest):
        seen.append([span._replace(pages=list(span.pages)) for span in spans.values()])
        return run(cache, spans, *rest)

    monkeypatch.setattr(Cache, "run", recorded)
    return seen
