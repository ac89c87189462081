"""What prefix_watch logs and counts. tests/text/test_prefixes.py has the kinds of change."""

import asyncio

import pytest

from harness import CHAT, completion
from running_command import says
from tokenweir.core.store import Store


def turn(number, system="Time is 10:01. Private orders."):
    texts = [f"Private text {n}" for n in range(2 * number - 1)]
    turns = [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(texts)]
    return {
        "model": "m",
        "max_tokens": 5,
        "messages": [{"role": "system", "content": system}, *turns],
    }


def counts(upstream, prompt, cached):
    usage = {"prompt_tokens": prompt, "completion_tokens": 1}
    upstream.replies(completion(usage=usage | {"prompt_tokens_details": {"cached_tokens": cached}}))


async def results(client):
    kinds = ("new", "extended", "changed", "evicted", "moved")
    found = {kind: await client.series("prefix_turns_total", result=kind) for kind in kinds}
    return {kind: count for kind, count in found.items() if count}


@pytest.mark.parametrize("workers", [1, 2])
async def test_each_cause_is_logged_and_counted(serve, upstream, workers):
    run = await serve(plugins=["defaults", "prefix_watch"], workers=workers)
    changed = "Time is 10:02. Private orders."
    script = [(turn(1), 0), (turn(2), 1000), (turn(2), 2000), (turn(3), 0), (turn(4, changed), 5)]
    for body, cached in script:
        counts(upstream, 500 * len(body["messages"]), cached)
        await run.fresh(1, **body)
        await asyncio.sleep(0.05)
    await says(
        run, "changed at messages[0].content, character 12; 2,995 tokens were computed again"
    )
    assert "no longer had it in its cache; 2,000 tokens" in run.server.output
    assert "Private" not in run.server.output
    assert await results(run.client) == {"new": 1, "extended": 2, "evicted": 1, "changed": 1}
    assert await run.client.series("prefix_recomputed_tokens_total") == 4995


async def test_another_replica_is_not_an_eviction(proxy, upstream, new_upstream, plugin, caplog):
    other = await new_upstream()
    picking = plugin("""
        @hookimpl
        def on_pick(exchange, replicas):
            return sorted(replicas, key=lambda each: each.url)[len(exchange.body["messages"]) > 2]
    """)
    client = await proxy([str(picking), "prefix_watch"], {"url": [upstream.url, other.url]})
    for number in (1, 2):
        counts(upstream, 1000, 0), counts(other, 1000, 0)
        await client.post(CHAT, turn(number))
    await client.get("/health")
    assert "went to another replica; 1,000 tokens" in caplog.text


@pytest.mark.parametrize("path", ["/v1/messages", "/v1/responses"])
async def test_a_plugins_change_is_seen_on_a_translated_api(proxy, plugin, caplog, path):
    stamping = plugin("""
        @hookimpl
        def on_forward(exchange):
            seen.append(1)
            exchange.system_prompt = f"Call {len(seen)}"
    """)
    client = await proxy(["prefix_watch", str(stamping)], {"apis": ["chat"]})
    for number in (1, 2):
        turns = turn(number)["messages"][1:]
        body = {"input": turns} if "resp" in path else {"messages": turns, "max_tokens": 5}
        assert (await client.post(path, {"model": "m", **body})).status == 200
    await client.get("/health")
    assert "messages[0].content, character 5" in caplog.text


async def test_keys_are_apart_failures_are_no_turns_and_no_text_is_kept(
    proxy, upstream, caplog, monkeypatch
):
    kept, do = [], Store._do
    monkeypatch.setattr(Store, "_do", lambda self, *call: kept.append(call) or do(self, *call))
    client = await proxy(["prefix_watch"], keys={"a": "a", "b": "b"})
    await client.post(CHAT, turn(1), headers={"api-key": "a"})
    await client.post(CHAT, turn(2, "Other"), headers={"api-key": "b"})
    upstream.replies({"error": {"message": "no"}}, 400)
    await client.post(CHAT, turn(2, "Other"), headers={"api-key": "a"})
    await client.get("/health")
    assert "prefix_watch" not in caplog.text
    assert kept and "Private" not in repr(kept)
