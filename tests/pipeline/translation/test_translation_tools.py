"""The test kit and `explain`, on translated requests."""

import asyncio
import json

import pytest
import yaml

from servers import TOKENWEIR, free_port
from tokenweir.testing import CUT, assert_same_at_every_split, run
from translated_traffic import ASKED, MESSAGES, whole_and_streamed

each_endpoint = pytest.mark.parametrize("endpoint", ["messages", "responses"])


@each_endpoint
@whole_and_streamed
def test_a_script_in_chat_answers_another_api(endpoint, stream):
    result = run("defaults", endpoint=endpoint, apis=["chat"], backend="Hi there", stream=stream)
    assert (result.text, result.sent_path) == ("Hi there", "/v1/chat/completions")
    assert "choices" not in result.json and result.exchange.client_endpoint == endpoint


@each_endpoint
def test_a_cut_shows_as_an_error(endpoint):
    result = run((), endpoint=endpoint, apis=["chat"], backend=["Hi", CUT], stream=True)
    assert result.text == "Hi" and "broke off" in result.error["message"]


def test_every_split_is_translated_alike():
    result = assert_same_at_every_split(
        {"redact": {"patterns": [r"\d{4}"], "replacement": "#"}},
        "It is 1234.",
        reasoning="Is it 1234?",
        tool_calls={"dial": {"pin": "1234"}},
        endpoints=["messages", "responses"],
        apis=["chat"],
    )
    assert (result.text, result.reasoning) == ("It is #.", "Is it #?")
    assert result.tool_calls == [("dial", {"pin": "#"})] and result.exchange.endpoint == "chat"


@pytest.fixture
def explained(tmp_path):
    """The steps that `explain` shows for a streamed Messages request, by what they do."""

    async def explain(*flags, **keys):
        (config := tmp_path / "c.yaml").write_text(yaml.safe_dump(keys))
        (request := tmp_path / "r.json").write_text(json.dumps(ASKED[MESSAGES] | {"stream": True}))
        process = await asyncio.create_subprocess_exec(
            *(*TOKENWEIR, "explain", config, request, "--json", "--path", MESSAGES, *flags),
            stdout=asyncio.subprocess.PIPE,
        )
        sections = json.loads((await process.communicate())[0])["sections"]
        return [step for part in sections for step in part["steps"] if "on_" not in step["what"]]

    return explain


async def test_explain_shows_the_way_there_and_back(explained, chat_only):
    steps = await explained("--send", backends={"up": {"url": chat_only.url}})
    there, back = (step for step in steps if step["what"] == "translates")
    assert json.loads(there["message"]["body"]) == chat_only.last.json
    assert "Hello" in back["message"]["body"] and back["note"].startswith("to messages")
    assert steps[-1]["who"] == "client" and "choices" not in steps[-1]["message"]["body"]


async def test_explain_shows_what_each_backend_would_get(explained, chat_only):
    backends = {
        "a": {"url": f"http://127.0.0.1:{free_port()}", "apis": ["messages"]},
        "b": {"url": chat_only.url},
    }
    steps = await explained(
        backends=backends, routes=[{"model": "*", "backend": "a", "fallback": "b"}]
    )
    first, translating, second = (
        each for each in steps if each["what"] in ("would get", "translates")
    )
    assert first["message"]["line"].endswith(MESSAGES) and "messages to chat" in translating["note"]
    assert second["message"]["line"].endswith("/v1/chat/completions") and not chat_only.requests


async def test_explain_says_that_a_server_which_is_down_may_need_chat(explained):
    steps = await explained(backends={"a": {"url": f"http://127.0.0.1:{free_port()}"}})
    assert any("may lack messages" in step["note"] for step in steps)
