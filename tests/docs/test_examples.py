"""Each file in examples/ has a test of its name here."""

import json
from pathlib import Path

from harness import CHAT, REQUEST
from tokenweir.testing import CUT, Rig, assert_same_at_every_split, run

EXAMPLES = Path(__file__).parents[2] / "examples"


def example(name, **options):
    return {str(EXAMPLES / f"{name}.py"): options}


def test_every_example_is_tested():
    assert [
        path.name for path in EXAMPLES.glob("*.py") if f"test_{path.stem}" not in globals()
    ] == []


def test_cap_tokens():
    assert run(example("cap_tokens", limit=2), "a b c").text == "a b"


def test_shout():
    result = run(example("shout"), "quiet please", stream=True)
    assert (result.text, result.sent["max_tokens"]) == ("QUIET PLEASE", 50)


def test_team_usage():
    with Rig(example("team_usage", teams=["green"])) as rig:
        assert rig.send().status == 403
        assert "X-Team" not in rig.send("a b", headers={"X-Team": "green"}).sent_headers
        assert b'team_output_tokens_total{team="green"} 2.0' in rig.get("/metrics").body


def test_hide_thinking():
    plugin, said = example("hide_thinking"), "<think>a\nb</think>\n1 < 2<think>c"
    assert assert_same_at_every_split(plugin, said).text == "1 < 2"
    assert run(plugin, backend=said, headers={"X-Show-Thinking": "yes"}).text == said


def test_pseudonyms():
    result = assert_same_at_every_split(
        example("pseudonyms"),
        "Sent to person2@example.com.",
        tool_calls={"mail": {"to": "person1@example.com"}},
        request="Mail a@one.test and b@two.test.",
    )
    assert "Mail person1@example.com and person2@example.com." in str(result.sent)
    assert (result.text, result.tool_calls) == (
        "Sent to b@two.test.",
        [("mail", {"to": "a@one.test"})],
    )


def test_off_topic():
    with Rig(example("off_topic", topics=["(?i)weather"], answer="No.")) as rig:
        result = rig.send("Weather today?", stream=True)
        assert (result.text, result.sent) == ("No.", None)
        assert rig.send("Time?").text == "Time?"


def test_transcript(tmp_path):
    with Rig(example("transcript", file=tmp_path / "log")) as rig:
        rig.send("a b")
        rig.send(backend=["a", " b", CUT], stream=True)
    lines = map(json.loads, (tmp_path / "log").read_text().splitlines())
    said = [(line["outcome"], line["reply"]["choices"][0]["message"]["content"]) for line in lines]
    assert said == [("ok", "a b"), ("failed", "a b")]


async def test_sticky_sessions(proxy, new_upstream):
    replicas = [await new_upstream() for _ in range(3)]
    backends = {"up": {"url": [each.url for each in replicas]}}
    client = await proxy([example("sticky_sessions")], backends=backends)
    for _ in range(6):
        await client.post(CHAT, REQUEST, headers={"X-Session-Id": "s"})
    assert sorted(len(each.requests) for each in replicas) == [0, 0, 6]
