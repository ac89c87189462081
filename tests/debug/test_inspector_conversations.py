"""What the inspector makes of an agent's traffic: turns, search, and cache misses."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent_traffic import (
    EDIT,
    PATHS,
    SOURCE,
    STEPS,
    SYSTEM,
    TASK,
    TOOLS,
    agent_request,
    chat_stream,
)
from harness import CHAT, REQUEST, chunk, completion
from tokenweir.debug.inspector import turns
from translated_traffic import MESSAGES, RESPONSES

each_api = pytest.mark.parametrize("path", PATHS)
CHAT_ONLY = {"apis": ["chat"]}


def said(turn):
    return [block["text"] for block in turn["blocks"]]


@each_api
async def test_a_conversation_is_turns_on_both_sides(inspected, upstream, path):
    client, page = await inspected(backend=CHAT_ONLY)
    call = {"index": 0, "id": "c", "function": {"name": "bash", "arguments": '{"command": "ls"}'}}
    thought, calls = chunk({"reasoning_content": "Hm."}), chunk({"tool_calls": [call]})
    upstream.streams(*chat_stream(thought, "One\n", "two", calls))
    await client.post(path, agent_request(path, 3, has_image=True))

    sides = await page.trace(view="conversation")
    assert (sides["client"]["api"], sides["backend"]["api"]) == (path.split("/")[2], "chat")
    for side in sides.values():
        system, user, *steps = side["turns"]
        assert [turn["role"] for turn in side["turns"]] == ["system", "user", *["assistant"] * 3]
        assert (said(system), said(user)[0]) == ([SYSTEM], TASK)
        assert user["blocks"][1]["image"].startswith("data:image/png;base64,")
        assert [tool["name"] for tool in side["tools"]] == list(TOOLS)
        for turn, (_, name, arguments, result) in zip(steps, STEPS, strict=True):
            call = turn["blocks"][-1]
            assert (call["name"], dict(call["arguments"])) == (name, arguments)
            assert said(call["result"]) == [result]
    assert [said(turn)[0] for turn in sides["client"]["turns"][2:]] == [step[0] for step in STEPS]
    for reply in (await page.trace())["replies"].values():
        blocks = [(b["kind"], b["text"] or b["name"]) for b in reply["turns"][0]["blocks"]]
        assert blocks == [("reasoning", "Hm."), ("text", "One\ntwo"), ("call", "bash")]
    assert (await page.rows())[0]["preview"].endswith(f"edit_file {EDIT['path']}")


@pytest.mark.parametrize(
    "url", ["http://127.0.0.1:9/a.png", "data:image/svg+xml;base64,AAAA", "data:text/html,x"]
)
def test_only_a_picture_that_came_in_the_request_is_drawn(url):
    content = [{"type": "image_url", "image_url": {"url": url}}]
    (turn,) = turns.request_turns({"messages": [{"role": "user", "content": content}]})
    assert [(block.kind, block.image) for block in turn.blocks] == [("image", None)]


NAMES = "role type content text input messages tool_calls function name id choices message output"
NAMES += " source summary tools image_url arguments reasoning_details"
WORDS = st.sampled_from(["tool", "assistant", "tool_use", "tool_result", "reasoning", "image", ""])
ODD = st.recursive(
    st.none() | st.integers() | WORDS,
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(NAMES.split()), inner),
)


@given(ODD)
def test_any_json_can_be_shown(odd):
    body = {"messages": [odd], "input": odd, "tools": [odd]}
    found = [*turns.request_turns(body), *turns.reply_turns(odd)]
    assert all(isinstance(block.text, str) for turn in found for block in turn.blocks)
    assert isinstance(turns.tools_of(body)[0].name, str)


@each_api
async def test_what_is_new_is_told_within_each_conversation(inspected, upstream, path):
    client, page = await inspected(backend=CHAT_ONLY)
    upstream.streams(*chat_stream("ok", cached=1000))
    for steps, task in ((0, "A"), (0, "B"), (1, "A"), (1, "B")):
        await client.post(path, agent_request(path, steps, task=task))
    b2, a2, b1, a1 = await page.rows()
    assert [row["previous"] for row in (a1, b1, a2, b2)] == [None, None, a1["id"], b1["id"]]
    assert not any(row["miss"] for row in (a2, b2))
    side = (await page.trace(view="conversation"))["client"]
    is_new = [turn["paths"][0] not in side["repeated"] for turn in side["turns"]]
    assert is_new == [False, False, True]


async def test_a_stored_response_is_the_last_turn(inspected, upstream):
    client, page = await inspected(backend=CHAT_ONLY)
    first = await client.post(RESPONSES, {"model": "m", "input": "one"})
    named = {"previous_response_id": first.json["id"]}
    await client.post(RESPONSES, {"model": "m", "input": "two", **named})
    second, first = await page.rows()
    assert second["previous"] == first["id"]


async def test_one_key_s_request_is_not_the_last_turn_of_another_s(inspected, upstream):
    client, page = await inspected(keys={"a": "key-of-a", "b": "key-of-b"})
    upstream.streams(*chat_stream("ok"))
    for steps, key in enumerate("ab"):
        await client.post(CHAT, agent_request(CHAT, steps), headers={"api-key": f"key-of-{key}"})
    assert (await page.rows())[0]["previous"] is None


STAMPS = """
    import itertools
    turns = itertools.count(1)
    @hookimpl
    def on_request(exchange):
        turn = next(turns)
        if {when}:
            exchange.system_prompt = f"Turn {{turn}}. " + exchange.system_prompt
"""
STEADY = """
    @hookimpl
    def on_request(exchange):
        exchange.system_prompt = "Be kind. " + exchange.system_prompt
"""


@each_api
@pytest.mark.parametrize("when", ["True", "turn == 1", "turn == 2"])
async def test_the_plugin_that_broke_the_prefix_is_named(inspected, upstream, plugin, path, when):
    before, culprit, after = plugin(STEADY), plugin(STAMPS.format(when=when)), plugin(STEADY)
    client, page = await inspected(list(map(str, (before, culprit, after))), backend=CHAT_ONLY)
    upstream.streams(*chat_stream("ok"))
    for steps in (1, 2):
        await client.post(path, agent_request(path, steps))
    finding = (await page.trace())["finding"]
    assert (finding["cause"], finding["who"]) == ("changed", culprit)
    assert finding["before"].startswith(
        "Be kind. Turn 1." if when != "turn == 2" else "Be kind. Be"
    )
    assert finding["after"].startswith("Be kind. Turn 2." if when != "turn == 1" else "Be kind. Be")


SECRET = "sk-held-0123456789"
CHANGES = {
    "edited": ({"system": SYSTEM.replace("shop", "shed")}, "/dev/shop.", "/dev/shed."),
    "reordered": ({"tools": dict(reversed(TOOLS.items()))}, "bash, read_file,", "edit_file, read"),
    "added": ({"tools": TOOLS | {"grep": "Search."}}, None, "grep"),
    "removed": ({"tools": dict(list(TOOLS.items())[1:])}, "bash", None),
    "secret": ({"system": SYSTEM[:200] + SECRET + "x" * 999}, "Follow", "••••"),
}


@pytest.mark.parametrize(("change", "before", "after"), CHANGES.values(), ids=CHANGES)
async def test_it_finds_what_prefix_watch_logs(
    inspected, upstream, plugin, caplog, change, before, after
):
    chain = [str(plugin(STEADY)), "prefix_watch"]
    client, page = await inspected(chain, backend=CHAT_ONLY | {"api_key": SECRET})
    upstream.streams(*chat_stream("ok"))
    for steps, changed in ((1, {}), (2, change)):
        await client.post(MESSAGES, agent_request(MESSAGES, steps, **changed))
        while not (trace := await page.trace())["is_final"]:
            pass
    finding = trace["finding"]
    assert finding["who"] == "client"
    assert ("prefix_watch: " in caplog.text) and finding["text"] in caplog.text
    for shown, wanted in ((finding["before"], before), (finding["after"], after)):
        assert shown is None if wanted is None else wanted in shown
    assert "sk-held" not in json.dumps(finding)


async def test_an_eviction_and_another_replica_are_told_apart(inspected, new_upstream, plugin):
    servers = [await new_upstream(), await new_upstream()]
    picks = plugin(f"""
        urls = iter({[servers[n].url for n in (0, 0, 0, 1)]})
        @hookimpl
        def on_pick(replicas):
            url = next(urls)
            return next(each for each in replicas if each.url.startswith(url))
    """)
    client, page = await inspected([str(picks)], backend={"url": [each.url for each in servers]})
    for steps, cached in enumerate((0, 1000, 0, 0)):
        for server in servers:
            server.streams(*chat_stream("ok", cached=cached))
        await client.post(CHAT, agent_request(CHAT, steps))
    assert [row["miss"] for row in await page.rows()] == ["moved", "evicted", None, None]


@each_api
async def test_search_covers_all_text(inspected, upstream, path):
    client, page = await inspected(backend=CHAT_ONLY)
    upstream.replies(completion("Grüße"))
    await client.post(CHAT, REQUEST, headers={"X-Trace": "abc123"})
    await client.post(CHAT, REQUEST | {"temperature": 9})
    upstream.streams(*chat_stream("Round", "ed on", "ce."))
    await client.post(path, agent_request(path, 3, task="x " * 20_000 + "needle"))
    for words in ("Quartermaster", "needle", "CODES.get", '"rounded once"', "cart.py needle"):
        assert len(await page.matches(words)) == 1, words
    assert await page.matches("CODES.get") == [SOURCE.splitlines()[-1]]
    assert await page.matches("GRÜßE") == ["Grüße"]
    assert await page.matches("abc123") == ["X-Trace: abc123"]
    assert await page.matches("needle abc123") == await page.matches('"once rounded"') == []
    assert [row["is_failure"] for row in await page.rows()] == [False, True, False]
    assert (await page.overview("failed"))["exchanges"][1]["match"]


async def test_further_requests_name_their_parent_and_keep_its_secrets(inspected, plugin):
    asks = plugin("""
        @hookimpl
        async def on_request(exchange):
            said = [{"role": "user", "content": "Is this safe? " + exchange.body["password"]}]
            await exchange.ask({"model": "guard", "messages": said})
    """)
    client, page = await inspected([str(asks)])
    await client.post(CHAT, REQUEST | {"password": "SECRET-of-the-parent"})
    further, parent = await page.rows()
    assert (further["parent"], further["asked_by"]) == (parent["id"], asks)
    assert (further["preview"], further["backends"]) == ("Is this safe? ••••", ["up"])
    assert "A plugin made this" in (await page.trace(view="draft"))["error"]
