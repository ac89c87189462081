import pytest

from translated_traffic import says


@pytest.fixture
def chat_only(upstream):
    upstream.speaks = set()
    says(upstream, "Hel", "lo")
    return upstream


@pytest.fixture
async def overloaded(new_upstream):
    """A server that speaks every API, and turns every request away."""
    server = await new_upstream()
    server.replies({"error": {"message": "Overloaded"}}, 529)
    return server


@pytest.fixture
def translating(proxy, chat_only, overloaded):
    """Start a proxy whose requests end up at `chat_only`, at once or after `overloaded`."""

    async def start(plugins=None, is_fallback=False, route=None, **keys):
        backends = {"native": {"url": overloaded.url}, "chat": {"url": chat_only.url}}
        stops = {"backend": "native", "fallback": "chat"} if is_fallback else {"backend": "chat"}
        routes = [{"model": "*", **stops, **(route or {})}]
        return await proxy(plugins, backends=backends, routes=routes, **keys)

    return start
