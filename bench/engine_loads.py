"""What the engine benchmark sends. Each load returns its figure, and checks every reply."""

import asyncio
import json
import subprocess
import sys
import time

import jsonschema

WORDS = ["river", "stone", "market", "engine", "winter", "garden", "letter", "bridge", "signal"]
TICKET = {
    "type": "object",
    "properties": {
        "sentiment": {"enum": ["positive", "negative", "neutral"]},
        "department": {"enum": ["billing", "shipping", "technical", "other"]},
        "is_urgent": {"type": "boolean"},
        "needs_reply": {"type": "boolean"},
    },
    "required": ["sentiment", "department", "is_urgent", "needs_reply"],
    "additionalProperties": False,
}


def text(chance, words):
    return " ".join(chance.choices(WORDS, k=words))


async def stream(session, url, messages, tokens):
    body = {"messages": messages, "max_tokens": tokens, "stream": True}
    # Each server reads one or the other.
    body |= {"ignore_eos": True, "min_tokens": tokens}
    async with session.post(f"{url}/v1/chat/completions", json=body) as response:
        response.raise_for_status()
        reply = await response.read()
    if b'"length"' not in reply[-2000:]:
        raise RuntimeError(f"{url} did not stream {tokens} tokens: {reply[-300:]}")


async def timed(*calls):
    began = time.perf_counter()
    await asyncio.gather(*calls)
    return time.perf_counter() - began


async def streams(session, url, chance, clients, words):
    """Tokens a second. No two prompts are alike, so that no server gains from a cache."""
    prompts = [[{"role": "user", "content": text(chance, words)}] for _ in range(clients)]
    return clients * 128 / await timed(*(stream(session, url, each, 128) for each in prompts))


async def beside_a_busy_process(session, url, chance, words):
    """Tokens a second of one short stream. The other process starts first, as a build would."""
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            await asyncio.sleep(0.2)
            messages = [{"role": "user", "content": text(chance, words)}]
            return 64 / await timed(stream(session, url, messages, 64))
        finally:
            busy.kill()


async def shared_prompt(session, url, chance, words):
    """Seconds for eight short answers."""
    system = {"role": "system", "content": text(chance, words)}
    chats = [[system, {"role": "user", "content": f"{n}: {text(chance, 4)}?"}] for n in range(8)]
    return await timed(*(stream(session, url, messages, 8) for messages in chats))


async def json_object(session, url, chance):
    """Seconds for one object."""
    ticket = f"Classify this ticket as JSON: order {chance.randrange(10**4)} never came!"
    body = {"messages": [{"role": "user", "content": ticket}], "temperature": 0, "max_tokens": 900}
    body["response_format"] = {"type": "json_object", "schema": TICKET}
    began = time.perf_counter()
    async with session.post(f"{url}/v1/chat/completions", json=body) as response:
        response.raise_for_status()
        reply = await response.json()
    seconds = time.perf_counter() - began
    jsonschema.validate(json.loads(reply["choices"][0]["message"]["content"]), TICKET)
    return seconds


async def warm_up(session, url, chance):
    chats = [[{"role": "user", "content": text(chance, 8)}] for _ in range(4)]
    await timed(*(stream(session, url, messages, 8) for messages in chats))
