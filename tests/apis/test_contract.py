"""What every API must do. One that is added to the folder is tested here with no edit."""

import pytest

from tokenweir import Assembler, Reject, Reply, Rewrite, TextPlugin, carries_output, hookimpl
from tokenweir.apis.endpoints import APIS, classify, usual_path
from tokenweir.apis.shapes import api_of
from tokenweir.apis.texts import prompt_texts, reply_texts
from tokenweir.apis.usage import read_counts
from tokenweir.testing import CUT, assert_same_at_every_split, events, reply, run

WITH_PATHS = [name for name, api in APIS.items() if api.paths]
generating = pytest.mark.parametrize("name", [n for n, api in APIS.items() if api.generates])
whole_and_streamed = pytest.mark.parametrize("stream", [False, True])


class OnRequest:
    def __init__(self, act):
        self.act = act

    @hookimpl
    def on_request(self, exchange):
        return self.act(exchange)


def api_named(name):
    return classify("POST", usual_path(name)).api


def test_no_two_apis_claim_one_path():
    for kind in ("paths", "bare_paths"):
        paths = [path for api in APIS.values() for path in getattr(api, kind)]
        assert len(paths) == len(set(paths))


@pytest.mark.parametrize("name", WITH_PATHS)
def test_every_spelling_of_a_path_reaches_its_api(name):
    for path in APIS[name].paths:
        for spelt in (f"/v1{path}", f"//v1{path.upper()}/", f"/v2/x/..{path};a", f"/a/b{path}"):
            target = classify("POST", spelt)
            assert (type(target.api), target.passthrough) == (APIS[name], spelt.startswith("/a/"))


@pytest.mark.parametrize("name", WITH_PATHS)
def test_the_prompt_is_found(name):
    api = api_named(name)
    texts = prompt_texts(api.sample_request("Hi"), api.prompt_roles)
    assert {(text.role, text.value) for text in texts} == {("user", "Hi")}


@pytest.mark.parametrize("name", APIS)
def test_an_error_is_one_in_a_reply_and_in_a_stream(name):
    api = APIS[name]("/")
    assert api.error(Reject("No."), ())["error"]["message"] == "No."
    assert api.error_event(Reject("No."), b"").is_error
    assert api.is_server_error(api.error_event(Reject("Busy.", 503), b""))
    assert not api.is_server_error(api.error_event(Reject("No."), b""))


@generating
def test_usage_is_read_as_it_was_written(name):
    counts = read_counts(api_named(name).usage(3, 4))
    assert (counts.input, counts.output) == (3, 4)


@generating
def test_a_stream_is_known_by_its_shape_and_adds_up_to_its_reply(name):
    whole, assembler = reply("One two", endpoint=name), Assembler()
    stream = events(whole, endpoint=name)
    for event in stream:
        assert issubclass(APIS[name], api_of(event.json))
        assembler.add(event)
    assert sum(carries_output(event.json) for event in stream) == 2
    assert [text.value for text in reply_texts(assembler.json)] == ["One two"]


@generating
@whole_and_streamed
def test_a_reply_is_relayed_and_measured(name, stream):
    result = run("defaults", "One two three", endpoint=name, stream=stream)
    assert (result.text, result.is_stream) == ("One two three", stream)
    exchange = result.exchange
    assert (exchange.outcome, exchange.stats.output_tokens) == ("ok", 3)
    assert (exchange.endpoint, exchange.client_endpoint, exchange.generates) == (name, name, True)


@generating
@whole_and_streamed
def test_a_plugin_can_answer(name, stream):
    answering = OnRequest(lambda exchange: Reply.text(exchange, "Mine"))
    result = run([answering], endpoint=name, stream=stream)
    assert (result.text, result.is_stream, result.sent) == ("Mine", stream, None)


@generating
def test_a_limit_reaches_the_server(name):
    limiting = OnRequest(lambda exchange: setattr(exchange, "max_output_tokens", 2))
    assert run([limiting], "One two three", endpoint=name).text == "One two"


@generating
def test_a_stream_that_stops_early_is_an_error(name):
    stream = events(reply("One two", endpoint=name), endpoint=name)
    last_token = max(n for n, event in enumerate(stream) if carries_output(event.json))
    unfinished = b"".join(event._encode() for event in stream[: last_token + 1])
    for script in (["One", CUT], [unfinished]):
        result = run([], endpoint=name, stream=True, backend=script)
        assert (result.error["code"], result.exchange.outcome) == ("backend_reply_cut", "failed")


@generating
def test_a_rewrite_holds_wherever_the_stream_is_cut(name):
    class Hiding(TextPlugin):
        def rewrite(self, exchange):
            return Rewrite("secret", "*")

    assert assert_same_at_every_split([Hiding()], "a secret s", endpoints=name).text == "a * s"


@generating
def test_as_chat_is_a_copy_that_has_the_prompt(name):
    def look(exchange):
        messages = exchange.as_chat()["messages"]
        assert messages == [{"role": "user", "content": "Hi"}]
        messages[0]["content"] = "Changed"

    assert run([OnRequest(look)], "Hi", endpoint=name).text == "Hi"
