import pytest

from responses_kit import call, chunk, whole
from tokenweir.apis.translate import chat_stream
from tokenweir.apis.translate.chat_blocks import pack_state, restore_state, unpack_state
from tokenweir.util.errors import Failure


class Recorder(chat_stream.ChatStream):
    """Fails if a block is used outside its turn."""

    request = reply = error = keepalive = fail = None

    def __init__(self):
        super().__init__({}, "r1")
        self.seen, self.current = [], None

    def on_start(self):
        return b"<"

    def on_open(self, block):
        assert (self.current, block.index) == (None, len(self.seen))
        self.current = block
        self.seen.append((block.name or block.kind, ""))
        return b"("

    def on_add(self, block, text):
        assert block is self.current and text
        self.seen[-1] = (self.seen[-1][0], self.seen[-1][1] + text)
        return text.encode()

    def on_close(self, block):
        assert block is self.current and block.text == self.seen[-1][1]
        self.current = None
        return b")"

    def on_end(self):
        assert self.current is None
        return b">"


def read(*chunks):
    recorder = Recorder()
    for each in chunks:
        recorder.feed(each)
    recorder.end()
    return recorder


def calls(*entries):
    return [chunk(tool_calls=[entry]) for entry in entries]


A, B = '{"p":"a"}', '{"p":"b"}'
TWO = [("ls", A), ("ls", B)]
BLOCKS = {
    "text around reasoning": (
        [chunk(content="A"), chunk(reasoning="b"), chunk(reasoning_content="c", content="D")],
        [("text", "A"), ("reasoning", "bc"), ("text", "D")],
    ),
    "reasoning under three names": (
        [chunk(reasoning="a", reasoning_content="a", reasoning_details=[{"text": "a"}])],
        [("reasoning", "a")],
    ),
    "parts": (
        [chunk(content=[{"type": "thinking", "thinking": [{"text": "a"}]}, {"text": "b"}])],
        [("reasoning", "a"), ("text", "b")],
    ),
    "refusal": ([chunk(content="", refusal="No")], [("refusal", "No")]),
    "all in one chunk": (
        [chunk("stop", content="Ok", tool_calls=[call("ls", None, "a"), call(None, A)])],
        [("text", "Ok"), ("ls", A)],
    ),
    "late name": (calls(call(None, A[:3]), call("ls", A[3:])), [("ls", A)]),
    "name in fragments": (calls(call("l", ""), call("s", ""), call(None, A)), [("ls", A)]),
    "name and id repeated": (calls(call("ls", A[:5], "a"), call("ls", A[5:], "a")), [("ls", A)]),
    "new id on each fragment": (calls(call("ls", A[:5], "a"), call("ls", A[5:], "b")), [("ls", A)]),
    "nested object": (
        calls(call("ls", '{"p":', "a"), call("ls", "{}", "a"), call("ls", "}", "a")),
        [("ls", '{"p":{}}')],
    ),
    "whole call repeated": (calls(call("ls", A, "a"), call("ls", A, "a")), [("ls", A)]),
    "interleaved": (
        calls(
            *(call("ls", A[:5], "a"), call("ls", B[:5], "b", 1)),
            *(call(None, A[5:]), call(None, B[5:], index=1)),
        ),
        TWO,
    ),
    "one index for all": (calls(call("ls", A, "a"), call("ls", B, "b")), TWO),
    "one index and no ids": (calls(call("ls", A), call("ls", B)), TWO),
    "no index": (
        calls(call("ls", A, "a", None), call("ls", "", "b", None), call(None, B, None, None)),
        TWO,
    ),
    "no arguments": (calls(call("a", ""), call("ls", A, index=1)), [("a", ""), ("ls", A)]),
    "arguments as an object": (calls(call("ls", {"p": "a"})), [("ls", A)]),
    "older function call": ([chunk(function_call={"name": "ls", "arguments": A})], [("ls", A)]),
    "text inside a call": (
        [*calls(call("ls", A[:5])), chunk(content="x"), *calls(call(None, A[5:]))],
        [("ls", A), ("text", "x")],
    ),
    "blanks around a call": (
        [chunk(content="\n"), *calls(call("ls", A)), chunk(content="\n")],
        [("ls", A)],
    ),
    "blanks before text": ([chunk(content=" "), chunk(content="a")], [("text", " a")]),
    "only blanks": ([chunk(content=" ")], [("text", " ")]),
    "missing members": ([{}, {"choices": None}, {"choices": [{}, 1]}, chunk(tool_calls=[{}])], []),
    "another choice": ([{"choices": [{"index": 1, "delta": {"content": "x"}}]}], []),
}


@pytest.mark.parametrize(("chunks", "expected"), BLOCKS.values(), ids=BLOCKS)
def test_blocks(chunks, expected):
    assert read(*chunks).seen == expected


def test_each_piece_is_sent_as_it_comes():
    it = Recorder()
    sent = [it.reasoning("a"), it.reasoning("b"), it.text("c"), it.text(""), it.text("d")]
    sent += map(it.feed, calls(call("ls", "{"), call(None, "}"), call("ls", "{", index=1)))
    assert sent == [b"<(a", b"b", b")(c", b"", b"d", b")({", b"}", b")({"]


def test_a_whole_reply_keeps_calls_apart_whatever_their_indices():
    blocks = Recorder().read_whole(whole(tool_calls=[call("ls", A, "a"), call("ls", A, "a")]))
    assert [(block.name, block.text) for block in blocks] == [("ls", A)] * 2


def test_call_ids_are_clean_and_new():
    it = Recorder()
    it.call_ids.add("old")
    given = ["good", "good", "old", "Bash:0", None, "x" * 65]
    ids = [b.id for b in it.read_whole(whole(tool_calls=[call("ls", A, id) for id in given]))]
    assert ids[0] == "good" and len(set(ids)) == len(given)
    assert all(id.startswith("call_") and id[5:].isalnum() for id in ids[1:])


@pytest.mark.parametrize(
    ("arguments", "said", "finish", "is_cut"),
    [
        (A, "stop", "tool_calls", False),
        (A, None, "tool_calls", False),
        ("", "tool_calls", "tool_calls", False),
        ("{'p': 1}", "tool_calls", "tool_calls", False),
        (A, "length", "length", False),
        ("", "length", "length", True),
        (A[:7], "length", "length", True),
        (A[:7], "tool_calls", "length", True),
        (A[:7], "SAFETY", "content_filter", True),
    ],
)
def test_finish_after_a_call(arguments, said, finish, is_cut):
    it = read(chunk(said, tool_calls=[call("ls", arguments)]))
    assert (it.finish, it.blocks[0].is_cut) == (finish, is_cut)


def test_tool_calls_without_a_call_is_a_stop():
    assert read(chunk("tool_calls", content="a")).finish == "stop"


@pytest.mark.parametrize("name", ["stop_reason", "matched_stop"])
@pytest.mark.parametrize(("value", "expected"), [("</v>", "</v>"), (7, None)])
def test_stop_string(name, value, expected):
    assert read({"choices": [{"finish_reason": "stop", name: value}]}).stop_string == expected


def test_usage_after_the_finish():
    it = read(chunk("stop", content="a"), {"choices": [], "usage": whole()["usage"]}, chunk())
    assert (*it.counts[:3], it.reasoning_tokens) == (100, 80, 7, 3)


@pytest.mark.parametrize(
    "chunks",
    [
        [chunk("abort")],
        [chunk("error")],
        calls(call(None, A)),
        calls(call("ls", A), call("ls", B, index=1), call(None, "more")),
    ],
)
def test_a_broken_reply_fails(chunks):
    with pytest.raises(Failure) as raised:
        read(*chunks)
    assert raised.value.status == 502


@pytest.mark.parametrize(
    "add",
    [
        lambda it, n: it.text("x"),
        lambda it, n: it.reasoning("x"),
        lambda it, n: it.feed(chunk(tool_calls=[call("ls", "{", index=n)])),
        lambda it, n: it.feed(chunk(reasoning_details=[{"data": "x" * 50}])),
    ],
)
def test_what_is_held_is_bounded(monkeypatch, add):
    monkeypatch.setattr(chat_stream, "MOST_HELD", 10_000)
    it = Recorder()
    with pytest.raises(Failure, match="too large"):
        for n in range(1000):
            add(it, n)


def test_opaque_state_comes_back():
    extra, detail = {"google": {"thought_signature": "c2ln"}}, {"type": "reasoning.text"}
    it = read(
        *(chunk(reasoning_details=[detail | {"text": text}]) for text in "Hm"),
        chunk(reasoning_details=[detail | {"signature": "s"}]),
        chunk(tool_calls=[call("ls", A, "Bash:0") | {"extra_content": extra}]),
    )
    message = {"tool_calls": [{"id": it.blocks[1].id}]}
    for block in it.blocks:
        restore_state(message, unpack_state(pack_state(block.state)))
    assert message["reasoning_details"] == [detail | {"text": "Hm", "signature": "s"}]
    assert message["tool_calls"][0]["extra_content"] == extra


@pytest.mark.parametrize("packed", [None, 1, "gAAAA", "tokenweir.é", "tokenweir.W10="])
def test_foreign_state_is_not_read(packed):
    assert unpack_state(packed) is None
