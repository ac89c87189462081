import random

import pytest

from response_store_cases import Site, StoreCases
from responses_kit import ARGUMENTS, LS, TOOLS, call, chat_request, whole, without_ids
from tokenweir.apis.translate.responses import without_own_items
from tokenweir.hub.hub import Hub
from tokenweir.util.errors import Reject


@pytest.fixture
async def site():
    hub = Hub()
    yield Site(hub)
    await hub.close()


class TestInMemory(StoreCases):
    pass


async def test_foreign_ids_are_left_to_their_server(site):
    body = {"previous_response_id": "resp_1", "input": [{"id": "rs_1"}, 1]}
    assert await site.expand(**body) == body


async def test_references(site):
    first = await site.respond("one", reply=whole(reasoning_content="Hm", content="ok"))
    _, listed = await site.ask("GET", first["id"], "/input_items")
    references = [{"id": item["id"]} for item in listed["data"] + first["output"]]
    await site.respond([*references, {"role": "user", "content": "two"}])
    assert site.texts == ["one", "ok", "two"]
    assert site.chat_request["messages"][1]["reasoning_content"] == "Hm"
    with pytest.raises(Reject, match="more than once"):
        await site.expand(input=references * 2)
    with pytest.raises(Reject, match="Nothing with the id"):
        await site.expand(input=[{"id": references[-1]["id"] + "0"}])


async def test_an_expanded_request_suits_a_real_server(site):
    first = await site.respond("one", reply=whole(reasoning_content="Hm", content="ok"))
    body = await site.expand(input="two", previous_response_id=first["id"])
    one, two = ({"role": "user", "content": text} for text in ("one", "two"))
    assert without_own_items(body) == {"input": [one, *without_ids(first["output"][1:]), two]}
    with pytest.raises(Reject, match="reserved"):
        await site.expand(**body)


async def test_a_history_that_a_plugin_changed_is_kept_as_the_model_saw_it(site):
    first = await site.respond("one")
    body = await site.expand(input="two", previous_response_id=first["id"])
    second = await site.finish(body | {"input": body["input"][1:]})
    await site.respond("three", second["id"])
    assert site.texts == ["ok", "two", "ok", "three"]


async def test_compaction_shortens_the_chain(site):
    first = await site.respond("one", reply=whole(content="long"))
    compacted = await site.respond([{"type": "compaction_trigger"}], first["id"])
    await site.respond("two", compacted["id"])
    (text,) = site.texts
    assert text.startswith("one") and text.endswith("ok\n\ntwo") and "long" not in text


async def test_input_items(site):
    second = await site.respond("two", (await site.respond("one"))["id"])

    async def page(**query):
        _, listed = await site.ask("GET", second["id"], "/input_items", **query)
        return [item["content"][0]["text"] for item in listed["data"]], listed

    assert (await page())[0] == ["two", "ok", "one"]
    texts, listed = await page(order="asc", limit="2")
    assert (texts, listed["has_more"]) == (["one", "ok"], True)
    texts, listed = await page(order="asc", after=listed["last_id"])
    assert (texts, listed["has_more"]) == (["two"], False)


@pytest.mark.parametrize(
    ("method", "below", "query", "status"),
    [
        ("POST", "/cancel", {}, 400),
        ("GET", "", {"stream": "true"}, 400),
        ("GET", "/input_items", {"limit": "0"}, 400),
        ("GET", "/input_items", {"order": "up"}, 400),
        ("GET", "/input_items", {"after": "x"}, 404),
        ("GET", "/other", {}, 404),
        ("PUT", "", {}, 405),
    ],
)
async def test_refusals(site, method, below, query, status):
    answered, json = await site.ask(method, (await site.respond("a"))["id"], below, **query)
    assert answered == status and json["error"]["message"]


def result_for(item, dice):
    image = [{"type": "input_image", "image_url": "data:image/png;base64,AAAA"}]
    members = {
        "shell_call": {"output": [{"stdout": "a", "outcome": {"type": "timeout"}}]},
        "apply_patch_call": {"status": "completed"},
        "tool_search_call": {
            "type": "tool_search_output",
            "tools": [LS | {"name": f"found{dice.randrange(3)}"}],
        },
    }.get(item["type"], {"output": dice.choice(["", "done", image])})
    return {"type": f"{item['type']}_output", "call_id": item["call_id"], **members}


def any_reply(dice):
    names = dice.choices(list(ARGUMENTS), k=dice.choice([0, 0, 1, 3]))
    calls = [call(name, ARGUMENTS[name], dice.choice([None, "c", "Bash:0"])) for name in names]
    if calls and dice.random() < 0.3:
        calls[0]["extra_content"] = {"google": {"thought_signature": "c2ln"}}
    texts = {name: dice.choice(["", "\n", "a"]) for name in ("reasoning_content", "content")}
    return whole(tool_calls=calls, **texts)


@pytest.mark.parametrize("seed", range(40))
async def test_each_turn_is_a_prefix_of_the_next(site, seed):
    dice = random.Random(seed)
    fields = {
        "tools": TOOLS,
        "instructions": "A",
        "reasoning": {"summary": "auto"} if seed % 2 else {},
    }
    new = [{"role": "developer", "content": "B"}, {"role": "user", "content": "hi"}]
    history, previous, before = [], None, {"messages": [], "tools": []}
    for _ in range(8):
        response = await site.respond(new, previous, reply=any_reply(dice), **fields)
        request = chat_request(input=history + new, **fields)
        assert request == site.chat_request | {"model": "m"}
        for name in ("messages", "tools"):
            assert request[name][: len(before[name])] == before[name]
        ids = [each["id"] for m in request["messages"] for each in m.get("tool_calls", ())]
        assert len(set(ids)) == len(ids)
        history, previous, before = history + new + response["output"], response["id"], request
        new = [result_for(item, dice) for item in response["output"] if "call_id" in item]
        for _ in range(dice.randint(0 if new else 1, 2)):
            said = {"role": dice.choice(["user", "developer"]), "content": "more"}
            new.insert(dice.randint(0, len(new)), said)
