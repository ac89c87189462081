"""Each file in examples/ has a test of its name here."""

import json
from pathlib import Path

import pytest

from harness import CHAT, REQUEST
from tokenweir import Reply
from tokenweir.testing import CUT, Pause, Rig, assert_same_at_every_split, reply, run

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


each_way = pytest.mark.parametrize(
    "way",
    [
        {"endpoint": endpoint, "stream": stream}
        for endpoint in ("chat", "responses", "messages", "completions")
        for stream in (False, True)
    ],
    ids=str,
)
DOWN = Reply({"error": {"message": "Down."}}, 503)


@each_way
def test_guard(way):
    with Rig([example("guard", model="small"), "defaults"]) as rig:
        passed = rig.send("Hi", backend="Hello", asked={"small": "Safe."}, **way)
        assert (passed.text, passed.asked[0].sent["messages"][1]["content"]) == ("Hello", "Hi")
        for verdict, status in ((["unsafe", Pause(0.01)], 400), ("Safety risk", 400), (DOWN, 503)):
            refused = rig.send(backend="Hello", asked=[verdict], **way)
            assert (refused.status, refused.sent is None) == (status, False)
            assert b"Hello" not in refused.body


def test_the_guard_reads_every_role_and_refuses_what_it_cannot_read():
    roles = ("system", "assistant", "user")
    with Rig(example("guard", model="small")) as rig:
        result = rig.send(messages=[{"role": each, "content": each} for each in roles])
        assert result.asked[0].sent["messages"][1]["content"].split() == list(roles)
        tokens = rig.send(endpoint="completions", prompt=[1, 2], asked=["safe"])
        assert (tokens.error["code"], tokens.sent) == ("content_filter", None)


def test_retry_lets_no_second_choice_out_unchecked():
    assert run(example("retry", pattern="."), n=2).error["param"] == "n"


@each_way
def test_retry(way):
    with Rig([example("retry", pattern=r"^\d+$", tries=2), "defaults"]) as rig:
        result = rig.send(asked=["four", "4"], **way)
        assert (result.text, result.asked[1].sent["messages"][1]["content"]) == ("4", "four")
        assert rig.send(asked=["four", "IV"], **way).status == 502
        assert rig.send(asked=[DOWN], **way).error["message"] == "Down."


@each_way
def test_cascade(way):
    with Rig([example("cascade", cheap="small"), "defaults"]) as rig:
        scripts = ("Cheap", "UNSURE", DOWN)
        said = [rig.send(backend="Strong", asked={"small": each}, **way).text for each in scripts]
        assert said == ["Cheap", "Strong", "Strong"]


@each_way
def test_best_of(way):
    result = run(example("best_of", judge="judge"), asked=["a", DOWN, "c", "Not 2 but 3"], **way)
    assert result.text == "c"
    assert [each.sent["model"] for each in result.asked] == ["mock"] * 3 + ["judge"]


@each_way
def test_tool_loop(way):
    calling = reply("Wait. ", tool_calls={"clock": {}})
    with Rig([example("tool_loop"), "defaults"]) as rig:
        result = rig.send(asked=[calling, "It is late."], **way)
        assert (result.text, result.tool_calls, result.error) == ("Wait. It is late.", [], None)
        assert len(result.pieces) > 3 or not way["stream"]
        assert result.asked[1].sent["messages"][-1]["tool_call_id"] == "call_0"
        assert "5 rounds" in rig.send(backend=calling, **way).error["message"]


@each_way
def test_own_backend(way):
    with Rig([example("own_backend"), "defaults"]) as rig:
        result = rig.send("a b c", model="backwards", **way)
        assert (result.text, result.sent, result.error) == ("c b a", None, None)
        assert rig.send("a b c", **way).text == "a b c"
        limit = {"max_output_tokens" if way["endpoint"] == "responses" else "max_tokens": 2}
        cut = rig.send("a b c", model="backwards", **way, **limit)
        (whole,) = cut.json.get("choices", [cut.json])
        ending = whole.get("finish_reason") or whole.get("stop_reason") or whole["status"]
        assert cut.text == "c b" and ending in ("length", "max_tokens", "incomplete")


def test_those_that_answer_leave_a_guards_question_alone():
    others = [example("retry", pattern="."), example("cascade", cheap="c"), example("tool_loop")]
    result = run([example("guard", model="small"), *others], asked={"small": "safe", "mock": "Hi"})
    assert result.text == "Hi"
    assert "tools" not in str([each.sent for each in result.asked])
