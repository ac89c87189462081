"""An event that is like the last is rewritten without being parsed, and to the same effect."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenweir import Event, Rewrite
from tokenweir.text.event_template import EventTemplate
from tokenweir.text.stream_rewriter import StreamRewriter

TEXTS = st.sampled_from(["se", "cret", " a", "é", "\u2028", "\ud83d", '"', "\n", "", "m", "x1"])
SHAPES = [
    '{"model":"m","choices":[{"index":0,"delta":{"content":%s}}]}',
    '{"model":"m","choices":[{"index":1,"delta":{"content":%s}}]}',
    '{"choices":[{"index":0,"delta":{"reasoning_content":%s},"logprobs":null}]}',
    '{"choices":[{"index":0,"delta":{"content":%s},"logprobs":{"content":["secret"]}}]}',
    '{"choices":[{"index":0,"delta":{"content":%s,"reasoning":"secret"}}]}',
    '{"choices":[{"index":0,"delta":{"content":%s},"finish_reason":"stop"}]}',
    '{"choices":[{"index":0,"text":%s}],"metadata":{"note":"secret"}}',
    '{"type":"content_block_delta","index":0,"delta":{"type":"text_delta","text":%s}}',
    '{"type":"content_block_delta","delta":{"type":"input_json_delta","partial_json":%s}}',
    '{"type":"response.output_text.delta","sequence_number":1,"output_index":0,"delta":%s}',
]
SPELLINGS = st.one_of(
    TEXTS.map(json.dumps),
    TEXTS.filter(str.isprintable).map(lambda text: json.dumps(text, ensure_ascii=False)),
    st.sampled_from(['"a","reasoning":"secret"', "null"]),
)
RUNS = st.lists(st.tuples(st.sampled_from(SHAPES), st.lists(SPELLINGS, max_size=6)), max_size=4)


def event_of(data):
    if name := json.loads(data).get("type"):
        return Event._from_frame(f"event: {name}\ndata: {data}\n\n".encode())
    return Event._from_line(data.encode(), continues=0)


def rewritten(rewrite, lines, edit=None):
    async def source():
        for number, line in enumerate(lines):
            event = event_of(line)
            if edit and number:
                edit(event.json)
            yield event

    async def collect():
        return [event._encode() async for event in rewrite.stream(source())]

    try:
        collect().send(None)  # Nothing in it waits.
    except StopIteration as done:
        frames = done.value
    assert "\u2028".encode() not in b"".join(frames)
    return [(event.event, event.json) for event in map(Event._from_frame, frames)]


@given(RUNS, st.sampled_from([("text",), ("text", "reasoning", "arguments", "echo")]))
def test_the_result_is_that_of_parsing_every_event(runs, kinds):
    rewrite = Rewrite(["secret", r"é\w"], "[é]", kinds=kinds)
    lines = [shape % spelling for shape, spellings in runs for spelling in spellings]
    quick = rewritten(rewrite, lines)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(EventTemplate, "of", lambda *_: None)
        assert quick == rewritten(rewrite, lines)


@pytest.mark.parametrize("shape", [SHAPES[0], SHAPES[7]])
def test_only_the_first_of_a_run_is_parsed(shape, monkeypatch):
    pushed, push = [], StreamRewriter.push
    monkeypatch.setattr(StreamRewriter, "push", lambda *given: pushed.append(1) or push(*given))
    lines = [shape % json.dumps(text) for text in ("a ", "se", "cr", "et", "\n")]
    sent = json.dumps(rewritten(Rewrite("secret", "[gone]"), lines))
    assert len(pushed) == 1 and "[gone]" in sent and '"cr"' not in sent


def test_what_an_earlier_plugin_wrote_is_rewritten_too():
    def edit(json):
        json["choices"][0]["delta"]["content"] = "secret"

    *_, (_, last) = rewritten(Rewrite("secret", "[gone]"), [SHAPES[0] % '"a"'] * 2, edit)
    assert last["choices"][0]["delta"]["content"] == "[gone]"


def test_a_text_that_looks_like_the_json_around_it_is_not_taken_for_that():
    lines = [f'{{"choices":[{{"index":0,"delta":{{"content":"{text}"}}}}]}}' for text in ":::1 "]
    sent = rewritten(Rewrite("::1", "[address]"), lines)
    assert "".join(json["choices"][0]["delta"]["content"] for _, json in sent) == ":[address] "
