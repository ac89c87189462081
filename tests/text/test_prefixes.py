"""Telling conversations apart, and finding where a turn parts from the last."""

import msgspec
import pytest

from tokenweir import CacheMiss, Fingerprint, Parting, Prompt, Served

SECRET = b"secret"
LONG = "".join(f"Rule {n}: be careful. " for n in range(400))


def tool(name):
    return {"type": "function", "function": {"name": name, "description": f"Does {name}."}}


def turns(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(texts)]


def chat(*texts, system="Time: 10:01", **more):
    return {"messages": [{"role": "system", "content": system}, *turns(*texts)], **more}


class Seen(dict):
    def send(self, body, scope=""):
        """Where it parts, "extends", or "new"."""
        prompt = Prompt.of(body, scope)
        found = (self[name] for name in prompt.earlier_names if name in self)
        decoded = (msgspec.json.decode(each, type=Fingerprint) for each in found)
        last = next(filter(prompt.follows, decoded), None)
        parting = last and prompt.parting(last, SECRET)
        kept = msgspec.json.encode(prompt.fingerprint(SECRET, last, parting))
        self.update(dict.fromkeys(prompt.names, kept))
        return str(parting or "extends") if last else "new"


def last_of(*bodies):
    seen = Seen()
    return [seen.send(body) for body in bodies][-1]


A, B, C = map(tool, "abc")
THREE, FIVE = ("q1", "a1", "q2"), ("q1", "a1", "q2", "a2", "q3")


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (chat("q1"), chat(*THREE), "extends"),
        (chat("q1"), chat(*THREE, system="Time: 10:02"), "messages[0].content, character 10"),
        (chat("q1"), chat(*THREE, system="Time: 10"), "messages[0].content, character 8"),
        (
            chat("q1", system=LONG),
            chat(*THREE, system=LONG + "!"),
            f"messages[0].content, character {len(LONG)}",
        ),
        (chat("q1", tools=[A, B]), chat(*THREE, tools=[B, A]), "tools[0] (tools reordered)"),
        (chat("q1", tools=[A, B]), chat(*THREE, tools=[A, B, C]), "tools[2] (added)"),
        (chat("q1", tools=[A, B]), chat(*THREE, tools=[B]), "tools[0] (something removed)"),
        (chat(*THREE), chat("q1", "a1", "q2!", "a2", "q3"), "messages[3].content, character 2"),
        (
            chat(*FIVE),
            chat("q2", "a2", "q3", "a3", "q4"),
            "messages[1] (something removed)",
        ),
        (
            {"system": "é 1", "messages": turns("q1")},
            {"system": [{"type": "text", "text": "é 2"}], "messages": turns(*THREE)},
            "system[0].text, character 2",
        ),
        (
            {"instructions": "Day 1", "input": "q1"},
            {
                "instructions": "Day 2",
                "input": [
                    *turns("q1"),
                    {"type": "function_call", "name": "f", "arguments": "{}", "call_id": "1"},
                    {"type": "function_call_output", "output": "ok", "call_id": "1"},
                ],
            },
            "instructions, character 4",
        ),
        ({"prompt": "At 1\nU: a\nA:"}, {"prompt": "At 1\nU: a\nA: b\nU: c\nA:"}, "extends"),
        (
            {"prompt": "At 1\nU: a\nA:"},
            {"prompt": "At 2\nU: a\nA: b\nU: c\nA:"},
            "prompt, character 3",
        ),
        ({"prompt": "At 1\nU: a\nA:"}, {"prompt": "At 1\nU: b\nA:"}, "new"),
        (chat("q1"), chat("another question"), "new"),
        (chat("q1"), chat("q1", system="You are a sub-agent."), "new"),
        (chat("q1"), chat(*THREE, model="other"), "new"),
        (chat("q1", "x" * 50, "q2"), chat("r1", "x" * 50, "r2", "a2", "r3"), "new"),
    ],
)
def test_where_the_second_parts(first, second, expected):
    assert last_of(first, second) == expected


@pytest.mark.parametrize(
    "again", [FIVE, ("q1", "a1", "q2", "regenerated", "q3"), ("q1", "a1", "edited"), THREE]
)
def test_a_retry_or_a_branch_extends_the_turn_that_it_came_from(again):
    assert last_of(chat("q1"), chat(*THREE), chat(*FIVE), chat(*again)) == "extends"


def test_conversations_that_open_alike_are_kept_apart():
    assert last_of(chat("q1"), chat("q1", system="Other"), chat(*THREE)) == "extends"


def test_scopes_are_kept_apart():
    seen = Seen()
    assert [seen.send(chat("q1"), "a"), seen.send(chat(*THREE), "b")] == ["new", "new"]


def test_a_cache_mark_that_moves_is_no_change():
    marked = [{"type": "text", "text": "q1", "cache_control": {"type": "ephemeral"}}]
    assert last_of(chat(marked), chat(*THREE)) == "extends"


def test_dropped_reasoning_is_found():
    first = chat(*THREE)
    first["messages"][2]["reasoning_content"] = "Hmm."
    assert last_of(first, chat(*FIVE)) == "messages[2] (something removed)"


def test_a_change_deep_in_a_text_is_placed_roughly_and_then_exactly():
    seen = Seen()
    bodies = [chat(*FIVE[: 2 * n + 1], system=f"{LONG[:5000]}{n}{LONG}") for n in range(3)]
    assert [seen.send(body) for body in bodies][1:] == [
        "messages[0].content, characters 4992 to 5023",
        "messages[0].content, character 5000",
    ]
    exact = Prompt.of(bodies[1]).parting(Prompt.of(bodies[0]))
    assert (exact.characters, exact.before[5000], exact.after[5000]) == ((5000, 5000), "0", "1")


def test_another_secret_gives_no_character():
    last = Prompt.of(chat("q1")).fingerprint(b"another")
    assert str(Prompt.of(chat(*THREE, system="x")).parting(last, SECRET)) == "messages[0].content"


HALF = Parting("system", "edited", 0.5)


@pytest.mark.parametrize(
    ("parting", "now", "expected"),
    [
        (None, Served("a", 1100, 992), None),
        (None, Served("b", 1100, 992), None),
        (None, Served("a", 1100, None), None),
        (None, Served("a", 1100, 100), ("evicted", 900, False)),
        (None, Served("b", 1100, 0), ("moved", 1000, False)),
        (None, Served("b", 1100, None), ("moved", 1000, True)),
        (HALF, Served("a", 1100, 400), ("changed", 600, False)),
        (HALF, Served("a", 1100, 992), None),
        (HALF, Served("a", 1100, None), ("changed", 500, True)),
    ],
)
def test_the_verdict(parting, now, expected):
    miss = CacheMiss.of(parting, Served("a", 1000, None), now)
    assert (miss and (miss.cause, miss.tokens, miss.is_estimated)) == expected
