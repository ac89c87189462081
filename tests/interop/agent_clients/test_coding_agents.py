"""Codex and Claude Code through `tokenweir serve --upstream`, to a scripted chat server."""

import itertools
import json
import re

import pytest

from coding_agents import PAGE, ClaudeCode, Codex
from scripted_server import CUT, OVERFLOW, STALL, calls, says


@pytest.fixture(params=[Codex, ClaudeCode])
def agent(request, tmp_path):
    kind, *model = request.param if isinstance(request.param, tuple) else [request.param]
    made = kind(tmp_path, *model)
    (made.folder / "a.txt").write_text("colour: red\n")
    return made


def finished(record):
    """The requests of a session that used its whole script and ended with its last words."""
    last = record.runs[-1]
    assert (last["status"], last["output"], record.unused) == (0, "Done.\n", []), last["errors"]
    return record.requests


def said(request, role):
    return [message["content"] for message in request["messages"] if message["role"] == role]


def tool_names(request):
    return [tool["function"]["name"] for tool in request["tools"]]


def assert_each_extends_the_last(requests):
    for earlier, later in itertools.pairwise(requests):
        assert later["messages"][: len(earlier["messages"])] == earlier["messages"]
        assert later["tools"] == earlier["tools"]


WITH_A_KNOWN_MODEL = pytest.mark.parametrize(
    "agent", [Codex, (Codex, "gpt-5.5"), ClaudeCode], indirect=True, ids=["codex", "gpt", "claude"]
)


@WITH_A_KNOWN_MODEL
def test_it_reads_and_edits_a_file_and_keeps_the_prefix(agent):
    (agent.folder / "b.txt").write_text("size: 3\n")
    script = [
        calls(agent.read("a.txt"), agent.read("b.txt"), content="Looking.", reasoning_content="Hm"),
        calls(agent.edit("a.txt", "colour: red", 'colour: "écru"')),
        says("Changed."),
        says("Done."),
    ]
    requests = finished(agent.run(["Change the colour.", "Thanks."], script))
    assert (agent.folder / "a.txt").read_text() == 'colour: "écru"\n'
    first, second = said(requests[1], "tool")
    assert "colour: red" in first and "size: 3" in second
    assert_each_extends_the_last(requests)
    messages = requests[-1]["messages"]
    assert (messages[2]["content"], messages[2]["reasoning_content"]) == ("Looking.", "Hm")
    assert len({call["id"] for each in messages for call in each.get("tool_calls", ())}) == 3
    assert len(said(requests[-1], "system")) == 1


@WITH_A_KNOWN_MODEL
def test_it_calls_an_mcp_tool(agent):
    searching = [calls(agent.search())] if agent.search() else []
    script = [*searching, calls(("mcp__notes__find", {"topic": "owls"})), says("Done.")]
    *_, asking, last = finished(agent.run(["Find my note."], script))
    assert "mcp__notes__find" in tool_names(asking)
    assert "A note on owls." in said(last, "tool")[-1]
    assert_each_extends_the_last([asking, last])


def test_a_new_conversation_begins_with_the_same_system_prompt_and_tools(agent):
    prompts = ("Hello.", "Tell me about the owls of this region.")
    (first,), (second,) = (finished(agent.run([each], [says("Done.")])) for each in prompts)
    assert (said(first, "system"), first["tools"]) == (said(second, "system"), second["tools"])


def test_it_compacts_when_the_context_overflows(agent):
    reading = calls(agent.read("a.txt"))
    script = [reading, reading, OVERFLOW, says("<summary>It is red.</summary>"), says("Done.")]
    # Claude Code compacts at once. Codex ends its turn, and compacts before the next.
    prompts = ["Read it twice.", "Go on."] if isinstance(agent, Codex) else ["Read it twice."]
    *_, too_long, _, last = finished(agent.run(prompts, script))
    assert "It is red." in said(last, "user")[0]
    assert len(said(last, "tool")) < len(said(too_long, "tool"))


def test_an_interruption_stops_the_generation_and_the_conversation_goes_on(agent):
    record = agent.run(["Read it.", "Go on."], [calls(agent.read("a.txt")), STALL, says("Done.")])
    assert_each_extends_the_last(finished(record))
    assert "outcome=cancelled" in record.log


def test_a_stream_that_breaks_in_a_call_is_asked_for_again(agent):
    _, last = finished(agent.run(["Read it."], [CUT, says("Done.")]))
    assert not any(message.get("tool_calls") for message in last["messages"])


@pytest.mark.parametrize("agent", [(Codex, "gpt-5.5"), (ClaudeCode, "claude-x")], indirect=True)
def test_the_local_fallback_in_the_docs_stands_in_for_a_hosted_api(agent, tmp_path):
    (sample,) = re.findall(r"```yaml\n([^`]*fallback[^`]*)```", PAGE)
    sample = re.sub(r'"https:.*?"', '"http://127.0.0.1:9", apis: [responses, messages]', sample)
    (config := tmp_path / "config.yaml").write_text(re.sub(r"\$\{\w+\}", "none", sample))
    script = [calls(agent.read("a.txt")), says("Done.")]
    first, last = finished(agent.run(["Read it."], script, serve=[config]))
    assert first["model"] == "qwen3" and "colour: red" in said(last, "tool")[0]


@pytest.mark.granite
def test_a_context_too_small_for_its_prompt_is_a_clear_error(agent, granite_gguf, tmp_path):
    backend = {"model": str(granite_gguf), "context": 4096}
    (config := tmp_path / "config.yaml").write_text(json.dumps({"backends": {"local": backend}}))
    (run,) = agent.run(["Hello."], serve=[config]).runs
    words = "ran out of room" if isinstance(agent, Codex) else "(limit 4096)"
    assert run["status"] == 1 and words in run["output"] + run["errors"]
