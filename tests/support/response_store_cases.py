"""What the store of responses does wherever it keeps them. A subclass gives the `site` fixture."""

import types

import pytest

from responses_kit import whole
from tokenweir.apis.translate.base import ChatServer
from tokenweir.apis.translate.responses import ResponsesTranslator
from tokenweir.hub import response_store
from tokenweir.pipeline import own_responses
from tokenweir.util.errors import Reject

LARGE = "x" * 10_000


class Site:
    def __init__(self, hub, redis=None):
        self.hub, self.redis = hub, redis

    async def expand(self, key="a", **body):
        return await own_responses.expand(self.hub, self.redis, key, body)

    async def respond(self, input, previous=None, key="a", reply=None, **fields):
        body = await self.expand(key, input=input, previous_response_id=previous, **fields)
        return await self.finish(body, key, reply)

    async def finish(self, body, key="a", reply=None):
        translator = ResponsesTranslator(body, "r1")
        self.chat_request = translator.request(ChatServer())
        response = translator.reply(reply or whole(content="ok"))
        await own_responses.keep(self.hub, self.redis, key, translator)
        return response

    async def ask(self, method, id, below="", key="a", **query):
        path = f"/v1/responses/{id}{below}"
        return await own_responses.answer(self.hub, self.redis, key, method, path, query)

    async def has(self, response, key="a"):
        return (await self.ask("GET", response["id"], key=key))[0] == 200

    @property
    def texts(self):
        return [message["content"] for message in self.chat_request["messages"]]


class StoreCases:
    async def test_continue_retrieve_and_delete(self, site):
        first = await site.respond("one", instructions="Only for the first.")
        second = await site.respond("two", first["id"])
        assert site.texts == ["one", "ok", "two"] and second["previous_response_id"] == first["id"]
        assert await site.ask("GET", second["id"]) == (200, second)
        deleted = {"id": second["id"], "object": "response", "deleted": True}
        assert await site.ask("DELETE", second["id"]) == (200, deleted)
        assert (await site.ask("DELETE", second["id"]))[0] == 404
        assert await site.has(first) and not await site.has(second)

    async def test_store_false_keeps_nothing(self, site):
        assert not await site.has(await site.respond("one", store=False))

    async def test_keys_are_strangers(self, site):
        mine = await site.respond("one")
        reference = {"type": "item_reference", "id": mine["output"][0]["id"]}
        for fields in ({"previous_response_id": mine["id"]}, {"input": [reference]}):
            with pytest.raises(Reject) as raised:
                await site.expand("b", **fields)
            assert raised.value.status == 404
        asked = [("GET", ""), ("DELETE", ""), ("GET", "/input_items"), ("POST", "/cancel")]
        theirs = [await site.ask(method, mine["id"], below, "b") for method, below in asked]
        assert await site.has(mine)
        await site.ask("DELETE", mine["id"])
        assert theirs == [await site.ask(method, mine["id"], below) for method, below in asked]

    async def test_a_lost_ancestor_is_an_error(self, site):
        first = await site.respond("one")
        second = await site.respond("two", first["id"])
        await site.ask("DELETE", first["id"])
        with pytest.raises(Reject, match="earlier turn") as raised:
            await site.respond("three", second["id"])
        assert raised.value.code == "previous_response_not_found"

    async def test_a_chain_takes_linear_space(self, site, monkeypatch):
        monkeypatch.setattr(response_store, "_BYTES_A_KEY", 30 * 13_000)
        first = last = await site.respond(LARGE)
        for _ in range(29):
            last = await site.respond(LARGE, last["id"])
        assert len(site.texts) == 59 and await site.has(first)

    @pytest.mark.parametrize("limit", ["_BYTES_A_KEY", "_BYTES_IN_ALL"])
    async def test_a_key_pushes_out_only_its_own(self, site, monkeypatch, limit):
        monkeypatch.setattr(response_store, limit, 60_000)
        theirs, used = await site.respond(LARGE, key="b"), await site.respond(LARGE)
        flood = []
        for _ in range(10):
            flood.append(await site.respond(LARGE))
            assert await site.has(used)
        assert await site.has(theirs, "b")
        assert await site.has(flood[-1]) and not await site.has(flood[0])

    async def test_age(self, site, monkeypatch):
        clock = types.SimpleNamespace(time=lambda: now)
        monkeypatch.setattr(response_store, "time", clock)
        now = 2e9
        unused, used = await site.respond("a"), await site.respond("b")
        idle = await site.respond("c", key="b")
        now += response_store._SECONDS_KEPT - 1
        assert await site.has(used)
        now += 2
        assert await site.has(used)
        assert not await site.has(unused) and not await site.has(idle, "b")
