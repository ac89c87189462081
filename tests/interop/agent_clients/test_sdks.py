"""Agent SDKs that speak Responses or Messages, on a scripted chat server and on the engine."""

import json
from pathlib import Path

import pytest

import offline
from coding_agents import recipe
from scripted_server import calls, says

LOOPS = 10
RECIPES = ("anthropic", "openai", "openai-agents", "pydantic-ai")


@pytest.fixture
def python(tool, tmp_path):
    """Run the SDKs' Python with these arguments, and give its output and the backend's requests."""

    def run(*arguments, **options):
        command = [tool("agent-sdks/bin/python"), *arguments]
        record = offline.run([command], {"HOME": tmp_path}, tmp_path, patience=250, **options)
        assert record.runs[0]["status"] == 0, record.runs[0]["errors"][-3000:] + record.log[-1000:]
        return record.runs[0]["output"], record.requests

    return run


def run_loops(python, **options):
    output, requests = python(Path(__file__).with_name("sdk_loops.py"), **options)
    report = json.loads(output)
    assert len(report) == LOOPS
    for name, (cities, answer) in report.items():
        assert cities == ["Paris"] and "17" in answer, (name, cities, answer)
    return requests


def test_each_finishes_a_tool_loop_on_a_chat_server(python):
    script = [
        calls(("get_weather", {"city": "Paris"}), reasoning_content="Ask."),
        says("17 degrees.", reasoning_content="Tell."),
    ]
    requests = run_loops(python, script=script * LOOPS)
    assert [bool(each.get("stream")) for each in requests[:4]] == [False, False, True, True]
    for first, second in zip(requests[::2], requests[1::2], strict=True):
        *earlier, calling, result = second["messages"]
        assert (earlier, second["tools"]) == (first["messages"], first["tools"])
        assert calling["reasoning_content"] == "Ask."
        assert result["tool_call_id"] == calling["tool_calls"][0]["id"]
        assert result["content"] == "It is 17 degrees and sunny."


def test_the_recipes_in_the_docs_work(python):
    script = [says("Paris.", reasoning_content="Easy.")] * len(RECIPES)
    output, _ = python("-c", "\n".join(map(recipe, RECIPES)), script=script)
    assert output == "Paris.\n" * len(RECIPES)


@pytest.mark.granite
def test_each_finishes_a_tool_loop_on_the_engine(python, granite_gguf):
    run_loops(python, serve=["--model", granite_gguf])
