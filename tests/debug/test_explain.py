"""`tokenweir explain`, run as a user runs it."""

import asyncio
import json
import os
from pathlib import Path
from typing import NamedTuple

import pytest
import yaml

from harness import CHAT, CUT, DONE, FINISH, REQUEST, ROLE, completion, text
from servers import TOKENWEIR, free_port
from tokenweir.debug.explain.saved_request import guess_path, parse_request

EXAMPLES = Path(__file__).parents[2] / "examples"
BODY = json.dumps(REQUEST)


class Printed(NamedTuple):
    status: int
    out: str
    err: str

    def line(self, *words):
        """The one line that has these words."""
        (found,) = [line for line in self.out.splitlines() if all(w in line for w in words)]
        return found


@pytest.fixture
def explain(upstream, tmp_path):
    async def run(request=REQUEST, *flags, env=None, **keys):
        keys.setdefault("backends", {"up": {"url": upstream.url}})
        (config := tmp_path / "c.yaml").write_text(yaml.safe_dump(keys, sort_keys=False))
        process = await asyncio.create_subprocess_exec(
            *(*TOKENWEIR, "explain", config, "-", *flags),
            **dict.fromkeys(("stdin", "stdout", "stderr"), asyncio.subprocess.PIPE),
            env=os.environ | (env or {}),
        )
        data = request if isinstance(request, str) else json.dumps(request)
        out, err = await process.communicate(data.encode())
        return Printed(process.returncode, out.decode(), err.decode())

    return run


async def test_each_change_is_put_down_to_its_plugin_and_nothing_is_sent(explain, upstream):
    upstream.lists("m", owner="sglang")
    plugins = ["defaults", {str(EXAMPLES / "cap_tokens.py"): {"limit": 7}}]
    request = REQUEST | {"nvext": {"guided_regex": "a+"}, "max_tokens": 99}
    printed = await explain(request, "--json", plugins=plugins)
    steps = [step for part in json.loads(printed.out)["sections"] for step in part["steps"]]
    changed = {
        (Path(step["who"]).name, change["path"], change["before"], change["after"])
        for step in steps
        for change in step["changes"]
    }
    assert changed == {
        ("merge_nvext", "nvext", '{"guided_regex": "a+"}', None),
        ("merge_nvext", "guided_regex", None, '"a+"'),
        ("cap_tokens.py", "max_tokens", "99", "7"),
        ("translate_dialect", "guided_regex", '"a+"', None),
        ("translate_dialect", "regex", None, '"a+"'),
    }
    assert (upstream.requests, printed.err) == ([], "")
    await explain(request, "--send", plugins=plugins)
    assert json.loads(steps[-1]["message"]["body"]) == upstream.last.json


async def test_fallbacks_are_shown_once_each_even_while_they_are_down(explain, upstream):
    down = [f"http://127.0.0.1:{free_port()}" for _ in range(2)]
    fallback = [{"backend": "picky", "upstream_model": "p"}, "up"]
    printed = await explain(
        REQUEST | {"stream": True},
        backends={"down": {"url": down}, "picky": {"mock": True}, "up": {"url": upstream.url}},
        routes=[{"model": "m*", "backend": "down", "upstream_model": "big", "fallback": fallback}],
    )
    assert printed.line("m to backend down as big, then picky as p, then up (route m*)")
    assert printed.line("cannot be reached", "dialect is unknown")
    assert printed.line('~ model: "m" -> "big"')
    assert printed.line("Attempt 3: up", "only if the one before fails")
    assert printed.out.count("would get") == 3
    assert "Unclosed" not in printed.err
    assert not upstream.requests


async def test_no_model_is_loaded(explain, tmp_path):
    (tmp_path / "broken.gguf").write_text("this would not load")
    printed = await explain(backends={"local": {"model": "broken.gguf", "preload": True}})
    assert printed.line("local", "would get", f"POST {CHAT}")
    assert (printed.status, printed.err) == (0, "")


async def test_a_refusal_and_an_answer_name_their_plugin(explain):
    refused = await explain(REQUEST | {"temperature": 3.5})
    assert refused.line("validate", "refused: 400 temperature must be between 0 and 2")
    assert "merge_nvext" not in refused.out
    topic = {str(EXAMPLES / "off_topic.py"): {"topics": ["hi"], "answer": "Not that."}}
    answered = await explain(plugins=[topic])
    assert answered.line("off_topic.py", "answered")
    assert answered.line('"content": "Not that."')


async def test_the_way_back(explain, upstream):
    plugins = ["defaults", {"redact": {"patterns": [r"\d{4}"]}}]
    upstream.replies(completion("pin 1234"))
    whole = await explain(REQUEST, "--send", plugins=plugins)
    assert whole.line('~ choices[0].message.content: "pin 1234" -> "pin [REDACTED]"')
    upstream.streams(ROLE, text("pin 12"), text("34"), FINISH, DONE)
    streamed = await explain(REQUEST | {"stream": True}, "--send", plugins=plugins)
    assert streamed.line('~ text: "pin 1234" -> "pin [REDACTED]"')
    assert streamed.line("trim_empty", "on_stream", "dropped")
    assert streamed.line('"content": "pin [REDACTED]"')
    upstream.streams(text("a"), 0.05, CUT)
    cut = await explain(REQUEST | {"stream": True}, "--send", plugins=plugins)
    assert cut.line("receives", "502 The backend's reply broke off")
    assert cut.line("Failed: status 502")


async def test_keys(explain, upstream):
    keys = {"red": {"key": "sk-red-12345", "models": ["other"]}}
    # Nothing listens there, so a limit that was looked up would show in the log.
    shared = {"keys": keys, "redis": f"redis://127.0.0.1:{free_port()}"}
    keys["red"]["requests_per_minute"] = 1
    anyone = await explain(REQUEST, "--send", "-H", "Authorization: Bearer stale-key", **shared)
    assert anyone.line("Done: status 200")
    assert "Authorization" not in upstream.last.headers
    for flags in (["--key", "red"], ["-H", "x-api-key: sk-red-12345"]):
        assert (await explain(REQUEST, *flags, **shared)).line("This key does not allow")
    allowed = await explain(REQUEST | {"model": "other"}, "--key", "red", **shared)
    assert (allowed.line("With the key"), allowed.err) == ("With the key red.", "")
    assert "did you mean red?" in (await explain(REQUEST, "--key", "redd", **shared)).err


async def test_no_secret_and_no_control_character_is_printed(explain, upstream, plugin):
    leaky = plugin("""
        import os
        @hookimpl
        def on_request(exchange):
            exchange.headers["X-Team"] = os.environ["TEAM_TOKEN"]
            exchange.headers["X-Other-Key"] = "SECRET-of-a-plugin"
            exchange.body["\\x1b[1m\\nforged"] = 1
        @hookimpl
        def on_response(exchange, reply):
            raise ValueError(f"{reply.json} " + exchange.body["messages"][0]["content"])
    """)
    upstream.replies({"error": {"message": "SECRET-held is wrong, and so is SECRET-client"}}, 401)
    url = upstream.url.replace("//", "//user:SECRET-login@") + "?code=SECRET-query"
    said = {"role": "user", "content": "\x1b[2J\x9b\x07\r\u202e SECRET-held \ud800"}
    tool = {"type": "mcp", "headers": {"X-Api-Key": "SECRET-mcp"}}
    printed = await explain(
        {"model": "m\x1b[H", "messages": [said], "api_key": "SECRET-field", "tools": [tool]},
        *("--send", "--full", "--path", f"{CHAT}?api-key=SECRET-in-path"),
        *("-H", "Authorization: Bearer SECRET-client"),
        backends={"up": {"url": url, "api_key": "SECRET-held"}},
        plugins=[str(leaky)],
        env={"TEAM_TOKEN": "SECRET-environment"},
    )
    assert upstream.last.headers["X-Team"] == "SECRET-environment"
    assert printed.line("on_response", "failed: ValueError", "is wrong")
    assert "Traceback" in printed.err
    everything = printed.out + printed.err
    assert "SECRET" not in everything
    assert everything.replace("\n", "").isprintable()
    assert "\nforged" not in everything


async def test_a_large_request_is_shortened_unless_asked_not_to(explain):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 10**6}}
    messages = [{"role": "user", "content": f"message {n}"} for n in range(2000)]
    request = REQUEST | {"messages": [*messages, {"role": "user", "content": [image]}]}
    short = await explain(request)
    assert short.line("1,989 more items") and short.line("base64,AAAA", "more characters")
    assert len(short.out) < 3000
    assert (await explain(request, "--full")).out.count('"message 1000"') == 2


@pytest.mark.parametrize(
    ("request_", "flags", "said"),
    [
        ('{"model": "m",\n}', [], "standard input: not valid JSON: Expecting property name"),
        ("", [], "it is empty"),
        ("[]", [], "a request is a JSON object"),
        (f"{BODY}\n{BODY}", [], "more than one JSON value"),
        (BODY, ["--path", "v1/embeddings"], "must start with a slash"),
        (BODY, ["-H", "sk-secret"], "write each header as `Name: value`"),
        ("GET /health", [], "without the chain"),
    ],
)
async def test_a_mistake_is_one_line(explain, request_, flags, said):
    printed = await explain(request_, *flags)
    assert (printed.status, printed.out, printed.err.count("\n")) == (1, "", 1)
    assert said in printed.err


@pytest.mark.parametrize(
    ("saved", "path", "headers"),
    [
        (BODY.encode("utf-8-sig"), None, {}),
        (BODY.encode("utf-16"), None, {}),
        (f'{{"custom_id": "1", "url": "/v1/x", "body": {BODY}}}\n'.encode(), "/v1/x", {}),
        (
            f"### try\r\nPOST http://h/a?b HTTP/1.1\r\nX: y\r\n\r\n{BODY}".encode(),
            "/a?b",
            {"X": "y"},
        ),
        (f"POST /a\n\n{BODY}\n".encode(), "/a", {}),
        (b"curl -sN h:80/a -o out/put --json @body.json | jq .a/b", "/a", {}),
        (
            f"$ curl http://h/a \\\n -H \"Api-Key: $MINE\" -H 'X: $MINE' \\\n -d '{BODY}'".encode(),
            "/a",
            {"Api-Key": "mine", "X": "$MINE"},
        ),
    ],
)
def test_the_ways_to_save_a_request(saved, path, headers, tmp_path, monkeypatch):
    monkeypatch.setenv("MINE", "mine")
    (tmp_path / "body.json").write_text(BODY)
    request = parse_request(saved, tmp_path)
    assert (request.method, request.path, dict(request.headers)) == ("POST", path, headers)
    assert json.loads(request.body) == REQUEST


@pytest.mark.parametrize(
    ("body", "path"),
    [
        ({"messages": []}, CHAT),
        ({"messages": [], "system": "s"}, "/v1/messages"),
        ({"prompt": "p"}, "/v1/completions"),
        ({"prompt": "p", "n_predict": 1}, "/completion"),
        ({"input": "i"}, "/v1/responses"),
        ({"input": [{"role": "user"}], "prompt": {"id": "p"}}, "/v1/responses"),
        ({"input": ["i"]}, "/v1/embeddings"),
        ({"input": "i", "model": "text-embedding-3-small"}, "/v1/embeddings"),
        ({"query": "q", "documents": []}, "/v1/rerank"),
        ({"input": "i", "voice": "v"}, "/v1/audio/speech"),
    ],
)
def test_the_path_goes_by_the_fields(body, path):
    assert guess_path(parse_request(json.dumps(body).encode(), Path())) == path


async def test_the_headers_that_a_backend_holds_are_shown_masked(explain, upstream):
    url = f"{upstream.url}/openai/deployments/gpt"
    backend = {"url": url, "api_key": "held-key-1", "headers": {"X-Team": "ours"}}
    printed = await explain(REQUEST, "--full", "-H", "X-Team: mine", backends={"up": backend})
    assert "\N{BULLET}" in printed.line("api-key")
    assert "X-Team: \N{BULLET}" in printed.out
    assert "held-key-1" not in printed.out
    assert "ours" not in printed.out
