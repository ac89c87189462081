"""Seeded properties of the chain, through real sockets."""

import json
import random
import typing
from collections import abc

import pytest
from openai.types import EmbeddingCreateParams
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming as Chat
from openai.types.completion_create_params import CompletionCreateParamsStreaming as Completions
from typing_extensions import get_type_hints, is_typeddict

from harness import CHAT, DONE, ENVELOPE, USAGE, frame

ROUNDS = 80
ALWAYS = {"metric_comments": {"when": "always"}}
TEXTS = ["", "", None, " ", "\n", "a", "é🌱", "\u2028", "data: [DONE]"]


def random_chunks(chance):
    """A chat stream with interleaved choices, blanks, reasoning and tool calls."""
    queues = []
    for index in range(chance.randint(1, 3)):
        deltas = [{"role": "assistant", "content": chance.choice(["", None])}]
        for _ in range(chance.randrange(6)):
            call = {"index": 0, "function": {"arguments": chance.choice(["{", "x"])}}
            field = chance.choice(["content", "content", "reasoning", "tool_calls"])
            deltas.append({field: [call] if field == "tool_calls" else chance.choice(TEXTS)})
        choices = [{"index": index, "delta": delta, "finish_reason": None} for delta in deltas]
        queues.append([*choices, {"index": index, "delta": {}, "finish_reason": "stop"}])
    order = [queue for queue in queues for _ in queue]
    chance.shuffle(order)
    chunks = [{**ENVELOPE, "choices": [queue.pop(0)]} for queue in order]
    return [*chunks, {**ENVELOPE, "choices": [], "usage": USAGE}]


def assemble(chunks):
    """The whole reply, joined up as SDKs do it. A role that came twice would show."""
    choices, reply = {}, {}
    for chunk in chunks:
        reply |= {"usage": chunk["usage"]} if "usage" in chunk else {}
        for choice in chunk["choices"]:
            whole = choices.setdefault(choice["index"], {"index": choice["index"], "message": {}})
            whole["finish_reason"] = choice["finish_reason"] or whole.get("finish_reason")
            for name, piece in choice["delta"].items():
                if name == "tool_calls":
                    (call,) = whole["message"].setdefault(name, [{"function": {"arguments": ""}}])
                    call["function"]["arguments"] += piece[0]["function"]["arguments"]
                elif piece:
                    whole["message"][name] = whole["message"].get(name, "") + piece
    return {**reply, "choices": [choices[index] for index in sorted(choices)]}


@pytest.mark.parametrize("line_end", [b"\n", b"\r\n", b"\r"])
async def test_any_split_into_reads_gives_the_same_output(proxy, upstream, line_end):
    client, chance = await proxy(), random.Random(1)
    for _ in range(ROUNDS // 4):
        chunks = [json.dumps(chunk, ensure_ascii=False).encode() for chunk in random_chunks(chance)]
        stream = (b"".join(b"data: %s\n\n" % each for each in chunks) + DONE).replace(
            b"\n", line_end
        )
        upstream.streams(stream)
        expected = (await client.stream()).body
        # Cuts among the line ends are the ones that matter most.
        ends = [at for at, byte in enumerate(stream) if byte in b"\r\n"]
        cuts = sorted({*chance.sample(ends, 4), *chance.sample(range(1, len(stream)), 4)})
        reads = [stream[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
        upstream.streams(*(step for read in reads for step in (read, 0.002)))
        got = (await client.stream()).body
        if line_end == b"\r\n":
            # An event leaves at its last CR, and the LF after that goes with the next one.
            got, expected = (
                [line for line in body.splitlines() if line] for body in (got, expected)
            )
        assert got == expected


@pytest.mark.parametrize("interior", [False, True])
async def test_trimming_and_comments_never_change_the_answer(proxy, upstream, interior):
    client, chance = await proxy([ALWAYS, {"trim_empty": {"interior": interior}}]), random.Random(2)
    for _ in range(ROUNDS):
        chunks = random_chunks(chance)
        upstream.streams(*map(frame, chunks), DONE)
        result = await client.stream()
        assert assemble(result.events) == assemble(chunks)
        assert result.metrics[-1]["output_tokens"] == USAGE["completion_tokens"]


async def test_filtering_a_stream_and_filtering_the_whole_reply_agree(proxy, upstream):
    chance = random.Random(3)
    arrays = ["choices", "choices/*", "choices/0", "choices/1"]
    members = [
        "",
        "/message",
        "/message/content",
        "/message/reasoning",
        "/message/tool_calls/function",
    ]
    paths = ["usage", "usage.total_tokens", "missing", *(a + m for a in arrays for m in members)]
    # What a stream keeps for the SDKs' sake, asked of the whole reply too.
    needed = ["choices/index", "choices/finish_reason", "choices/message/role"]
    for _ in range(8):
        dropped = chance.sample(
            [path for path in paths if "/message/" in path or "usage" in path], 1
        )
        client = await proxy(["trim_empty", {"filter_fields": {"drop": dropped}}])
        for _ in range(ROUNDS // 4):
            chunks, asked = random_chunks(chance), chance.sample(paths, chance.randint(1, 3))
            if "tool_calls" in dropped[0]:
                asked = [path for path in asked if "tool_calls" in path or "usage" in path] or [
                    "usage"
                ]
            upstream.streams(*map(frame, chunks), DONE)
            streamed = await client.stream(response_fields=asked)
            upstream.replies(assemble(chunks))
            whole = await client.chat(response_fields=asked + needed)
            assert assemble(streamed.events) == whole.json, (dropped, asked)


# OpenAI's documented ranges, which its types do not express.
RANGES = {
    "temperature": (0, 2),
    "top_p": (0, 1),
    "frequency_penalty": (-2, 2),
    "presence_penalty": (-2, 2),
    "n": (1, 20),
    "best_of": (20, 20),
    "logprobs": (0, 5),
    "top_logprobs": (0, 20),
    "logit_bias": (-100, 100),
    "seed": (-(2**63), 2**63 - 1),
}


def build(kind, chance, name=""):
    """A random value of one of the SDK's types."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if is_typeddict(kind):
        hints = get_type_hints(kind, include_extras=True)
        required = {key for key, hint in hints.items() if "Required[" in repr(hint)[:30]}
        chosen = [key for key in hints if key in required or chance.random() < 0.4]
        return {key: build(hints[key], chance, key) for key in chosen}
    if origin is typing.Literal:
        return chance.choice(arguments)
    if origin in (dict, abc.Mapping):
        return {str(chance.randrange(999)): build(arguments[1], chance, name)}
    if origin in (list, abc.Iterable, abc.Sequence) or "SequenceNotStr" in repr(origin):
        return [build(arguments[0], chance, name) for _ in range(chance.randint(1, 3))]
    if origin is typing.Annotated:
        return build(arguments[0], chance, name)
    if arguments:
        return build(chance.choice(arguments), chance, name)
    if kind in (int, float):
        low, high = RANGES.get(name, (1, 200_000))
        return chance.choice([low, high, kind(chance.uniform(low, high) / 2 + low / 2)])
    return {str: "text", bool: chance.random() < 0.5, object: [1], type(None): None}[kind]


def within_the_documented_rules(body):
    if body.get("top_logprobs"):
        body["logprobs"] = True
    if body.get("tool_choice") not in (None, "none", "auto"):
        body["tools"] = [{"type": "function", "function": {"name": "text"}}]
    return body


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(
    ("path", "kind"),
    [(CHAT, Chat), ("/v1/completions", Completions), ("/v1/embeddings", EmbeddingCreateParams)],
)
async def test_whatever_the_sdks_types_can_build_passes_validate(proxy, path, kind, strict):
    client, chance = await proxy([{"validate": {"strict": strict}}]), random.Random(4)
    for _ in range(4 * ROUNDS):
        result = await client.post(path, within_the_documented_rules(build(kind, chance)))
        assert result.status == 200, result.error["message"]
