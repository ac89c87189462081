"""A stream that is read by templates gives what it would if each event were parsed."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenweir.apis.shapes import Assembler
from tokenweir.debug.tracing.streams import Assembly
from tokenweir.debug.tracing.templates import TextReader
from tokenweir.net.event import Event


def chat(delta, choice=None, **more):
    return {"id": "c", "choices": [{"index": 0, "delta": delta, **(choice or {})}], **more}


def block(kind, name, text):
    return {"type": "content_block_delta", "index": 0, "delta": {"type": kind, name: text}}


ALIKE = {
    "text": lambda text, n: chat({"content": text}),
    "second choice": lambda text, n: chat({"content": text}, {"index": 1}),
    "reasoning": lambda text, n: chat({"reasoning_content": text}),
    "call": lambda text, n: chat({"tool_calls": [{"index": 0, "function": {"arguments": text}}]}),
    "padded": lambda text, n: chat({"content": text}, obfuscation="x" * n),
    "completion": lambda text, n: {"choices": [{"index": 0, "text": text}]},
    "messages": lambda text, n: block("text_delta", "text", text),
    "responses": lambda text, n: {
        "type": "response.output_text.delta",
        "sequence_number": n,
        "output_index": 0,
        "delta": text,
    },
}
UNALIKE = {
    "token ids": lambda text, n: chat({"content": text}, {"token_ids": [7]}),
    "two texts": lambda text, n: chat({"content": text, "reasoning": "hm"}),
    "unknown text": lambda text, n: chat({"content": text, "other": "hm"}),
    "text as model": lambda text, n: chat({"content": "c"}, model=text),
    "error": lambda text, n: chat({"content": text}, error={"message": "no"}),
}
TEXTS = st.sampled_from(["c", "", ",", '","x":"', "é\n", "\ud83d", ',"obfuscation":"a"', "\0"])


def events_of(made, is_ascii=True):
    for each in made:
        data = json.dumps(each, ensure_ascii=is_ascii).encode(errors="backslashreplace")
        name = f"event: {each['type']}\n".encode() if "type" in each else b""
        yield Event._from_frame(name + b"data: " + data + b"\n\n")


@given(
    st.lists(
        st.tuples(st.sampled_from([*ALIKE.values(), *UNALIKE.values()]), st.lists(TEXTS)),
        max_size=4,
    ),
    st.booleans(),
)
def test_the_pieces_and_the_reply_are_the_same(runs, is_ascii):
    made = [make(text, n) for make, texts in runs for n, text in enumerate(texts)]
    reader, assembly, parsing = TextReader(), Assembly(), Assembler()
    for event in events_of(made, is_ascii):
        pieces, template = reader.read(event, event._encode())
        assert pieces == TextReader().read(event, event._encode())[0]
        assembly.add(event, template, pieces[0][1] if template else "")
        parsing.add(event)
    assert json.loads(assembly.whole()[0] or "{}") == parsing.json


@pytest.mark.parametrize("kind", [*ALIKE, *UNALIKE])
def test_only_events_that_differ_in_text_alone_go_unparsed(kind):
    reader, make = TextReader(), (ALIKE | UNALIKE)[kind]
    events = events_of(make(f"word {n}", n) for n in range(10))
    unparsed = [reader.read(event, event._encode())[1] is not None for event in events]
    assert sum(unparsed) == (8 if kind in ALIKE else 0)
