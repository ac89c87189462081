"""`Rewrite`: the same as `re.sub` however the text is cut, in every endpoint's format."""

import json
import random
import re
from dataclasses import dataclass

import pytest
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

from tokenweir import Assembler, Event, Exchange, Reject, Rewrite, TextPlugin, request_texts
from tokenweir.apis.endpoints import Target
from tokenweir.testing import (
    CUT,
    assert_same_at_every_split,
    chunk,
    events,
    reply,
    run,
)
from tokenweir.text import partial_regex
from tokenweir.text.stream_rewriter import StreamRewriter

EVERYTHING = ("text", "reasoning", "arguments")


@dataclass
class Applying(TextPlugin):
    what: Rewrite | None

    def rewrite(self, exchange):
        return self.what


def applying(*arguments, **options):
    return Applying(Rewrite(*arguments, **options))


def marked(match):
    return f"<{match[0]}>"


def fed(rewrite, pieces, is_json=False):
    scanner = rewrite._new_scanner(is_json)
    return [*(scanner.feed(piece, last=False) for piece in pieces), scanner.feed("", last=True)]


ATOMS = ["a", "b", " ", r"\n", ".", "[^a]", r"\w", r"\b", r"\B", "^", "$", r"\Z", r"\1"]
ATOMS += ["(?<=a)", "(?<!b )", r"(?<=a\b)", "(?<=a(?=b))", "(?<=^a)"]
SHAPES = ["{}{}", "{}{}", "(?:{}|{})", "({}){}", "(?={}){}", "{}(?!{})", "(?>{}){}", "(?(1){}|{})"]
SHAPES += [f"(?:{{}}){count}{{}}" for count in ("*", "+", "?", "*?", "+?", "{{1,3}}", "++")]
REGEXES = st.recursive(
    st.sampled_from(ATOMS),
    lambda inner: st.builds(str.format, st.sampled_from(SHAPES), inner, inner),
    max_leaves=6,
)
PIECES = st.lists(st.text("aab \n\0", min_size=1, max_size=3), min_size=1, max_size=6)


@settings(max_examples=600)
@given(st.sampled_from(["", "(?s)", "(?m)"]), REGEXES, PIECES)
@example("", r"\w+@", ["a" * 40, "@ ", "b" * 40, " c@"])
@example("", r"\b([\w.]+)@", ["a." * 30, " a.", "b" * 40 + "@"])
@example("", r"(\w+) \1", ["b" + "a" * 40, " " + "a" * 40])
def test_any_pattern_gives_what_re_sub_does(flags, source, pieces):
    try:
        expected = re.sub(flags + source, marked, "".join(pieces))
    except (re.error, SystemError):
        assume(False)
    rewrite = Rewrite(flags + source, marked)
    assert "".join(fed(rewrite, pieces)) == rewrite("".join(pieces)) == expected


@pytest.mark.parametrize(
    ("pattern", "pieces", "sent"),
    [
        ("secret", ["a sec", "ond sec", "ret"], ["a ", "second ", "#", ""]),
        (r"\d+", ["a 1", "2", " b 3"], ["a ", "", "# b ", "#"]),
        (r"\bcat\b", ["cat", "s cat", "."], ["", "cats ", "#.", ""]),
        ("(?s)<t>.*?</t>", ["a<t>b", "c</", "t>d", "e"], ["a", "", "#d", "e", ""]),
        ("abc|a", ["ab", "d"], ["", "#bd", ""]),
        (r"a(?!bc)", ["ab", "c ab", "d"], ["", "abc ", "#bd", ""]),
        (r"\Z", ["a", "b"], ["a", "b", "#"]),
    ],
)
def test_no_more_is_held_than_could_still_match(pattern, pieces, sent):
    assert fed(Rewrite(pattern, "#"), pieces) == sent


def test_overlapping_matches_of_several_patterns_are_replaced_as_one():
    rewrite, text = Rewrite([r"\d{4}", r"\d{6}-x", "x+y"], "#"), "a 123456-xxy 1234 b"
    assert rewrite(text) == "".join(fed(rewrite, text)) == "a # # b"


def test_a_long_hold_is_not_searched_again_for_every_piece(monkeypatch):
    searched, search = [], partial_regex.Pattern.look

    def counting(self, text, start):
        searched.append(len(text) - start)
        return search(self, text, start)

    monkeypatch.setattr(partial_regex.Pattern, "look", counting)
    assert "".join(fed(Rewrite("<.*?>", ""), ["<", *["abcd"] * 5000, ">!"])) == "!"
    assert sum(searched) < 100 * 20_000


def test_a_long_word_does_not_stall_a_pattern_that_opens_with_a_run():
    # Searched from each of its letters, this word would outlast the test's time limit.
    word = "a" * 2_000_000
    assert Rewrite(r"([\w.]+)@x", r"\1")(f"{word} b@x") == f"{word} b"


VALUES = st.recursive(
    st.text('ab"\\\né🌱/') | st.integers(0, 200) | st.booleans() | st.none(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("xy"), inner),
    max_leaves=6,
)


@given(VALUES, st.booleans(), st.integers(1, 4))
def test_json_is_rewritten_as_its_reader_sees_it(value, is_ascii, size):
    pattern, new = re.compile('a\n|"b|é🌱|^17$|true'), '"\\'

    def expected(value):
        if isinstance(value, dict):
            return {name: expected(each) for name, each in value.items()}
        if isinstance(value, list):
            return list(map(expected, value))
        return (
            pattern.sub(lambda _: new, str(value)) if value == 17 or type(value) is str else value
        )

    text = json.dumps([value, 17, "a\né🌱"], ensure_ascii=is_ascii)
    pieces = [text[start : start + size] for start in range(0, len(text), size)]
    rewritten = "".join(fed(Rewrite(pattern, lambda _: new), pieces, is_json=True))
    assert json.loads(rewritten) == expected(json.loads(text))
    assert "".join(fed(Rewrite("a\nz", "#"), pieces, is_json=True)) == text


@pytest.mark.parametrize(
    ("broken", "expected"),
    [
        (" a secret: no", " a #: no"),
        ('{"a": "secret \\u00', '{"a": "# \\u00'),
        ("{a: secret", '{a: "#"'),
    ],
)
def test_arguments_that_are_not_json_are_rewritten_too(broken, expected):
    assert "".join(fed(Rewrite("secret", "#"), broken, is_json=True)) == expected


def test_every_kind_is_rewritten_on_every_endpoint():
    result = assert_same_at_every_split(
        ["defaults", applying(r"se\w+", "#", kinds=EVERYTHING)],
        "a secret, a sea",
        reasoning="my secret",
        tool_calls={"send": {"to": ["secret"]}, "search": '{"q": "s\\u0065a"}'},
    )
    assert (result.text, result.reasoning) == ("a #, a #", "my #")
    assert result.tool_calls == [("send", {"to": ["#"]}), ("search", {"q": "#"})]


def test_by_default_only_the_answer_is_rewritten():
    result = assert_same_at_every_split(
        applying("ab", "#"), "ab a", reasoning="ab", tool_calls={"f": {"x": "ab"}}
    )
    assert (result.text, result.reasoning, result.tool_calls) == ("# a", "ab", [("f", {"x": "ab"})])
    plain = assert_same_at_every_split(
        applying("ab", "#"), "ab a", endpoints=["completions", "native"]
    )
    assert plain.text == "# a"


def test_choices_and_tool_calls_may_take_turns():
    def call(index, piece):
        return chunk(tool_calls=[{"index": index, "function": {"arguments": piece}}])

    script = [chunk("sec"), chunk("s", index=1), chunk("ret"), chunk("ecret s", index=1)]
    script += [call(0, '["sec'), call(1, '["se'), call(0, 'ret"]'), call(1, 'cret"]')]
    script += [chunk(finish_reason="stop"), chunk("ec", index=1, finish_reason="stop")]
    result = run(applying("secret", "#", kinds=EVERYTHING), backend=script, stream=True)
    assert [choice["message"]["content"] for choice in result.json["choices"]] == ["#", "# sec"]
    assert [call.arguments for call in result.tool_calls] == [["#"], ["#"]]


def test_held_reasoning_arrives_before_the_answer_and_held_text_before_the_finish():
    script = [chunk(reasoning="a sec"), chunk("b se"), chunk(finish_reason="stop")]
    result = run(applying("secret", "#", kinds=EVERYTHING), backend=script, stream=True)
    assert [event.json for event in result.events] == [
        *(chunk(reasoning=each) for each in ("a ", "sec")),
        *(chunk(each) for each in ("b ", "se")),
        chunk(finish_reason="stop"),
    ]


def test_held_text_arrives_when_there_is_no_finish_reason():
    assert run(applying("secret", "#"), backend=[chunk("a sec")], stream=True).text == "a sec"


@pytest.mark.parametrize("ending", [CUT, {"error": {"message": "lost"}}])
def test_held_text_is_dropped_when_the_stream_fails(ending):
    result = run(applying("secret", "#"), backend=[chunk("a secre"), ending], stream=True)
    assert (result.text, bool(result.error)) == ("a ", True)


def test_closing_events_agree_with_the_deltas_and_stay_in_sequence():
    numbers = iter("123456")
    plugin = applying(r"x+", lambda _: next(numbers))
    result = run(plugin, backend=["ax", "xb x"], endpoint="responses", stream=True)
    assert result.text == result.json["output"][0]["content"][0]["text"] == "a1b 2"
    assert result.body.count(b"a1b 2") == 4
    assert [event.json["sequence_number"] for event in result.events] == list(
        range(len(result.events))
    )
    assert all(event.event == event.json["type"] for event in result.events)


def test_a_stream_with_nothing_to_hold_is_sent_byte_for_byte():
    stream = (
        b': hi\n\ndata: {"choices": [ {"delta": {"content": "caf\\u00e9"}}]}\n\ndata: [DONE]\n\n'
    )
    for plugin in (applying("secret", "#"), Applying(None)):
        assert run(plugin, backend=[stream], stream=True).body == stream


def test_a_replacement_may_refuse():
    def refuse(match):
        raise Reject("Not that.", 451)

    assert assert_same_at_every_split(applying("secret", refuse), "a secret").status == 451


@pytest.mark.parametrize("keep", [False, True])
def test_logprobs_go_unless_they_are_kept(keep):
    whole = reply("a")
    whole["choices"][0]["logprobs"] = {"content": [{"token": "a"}]}
    for script, stream in [(whole, False), (events(whole), True)]:
        result = run(applying("b", "#", keep_tokens=keep), backend=script, stream=stream)
        assert bool(result.json["choices"][0]["logprobs"]) is keep


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="got 'thinking'"):
        Rewrite("a", "b", kinds="thinking")
    with pytest.raises(ValueError, match="at least one pattern"):
        Rewrite([], "b")
    with pytest.raises(TypeError, match="must be a str, not NoneType"):
        Rewrite("a", lambda match: None)("a")


IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "[1]"}}


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (
            {
                "model": "m",
                "messages": [
                    {"role": "user", "content": [IMAGE, {"type": "text", "text": "a"}]},
                    {"role": "assistant", "content": None, "reasoning": "b", "tool_calls": [CALL]},
                    {"role": "tool", "tool_call_id": "1", "content": "c"},
                ],
                "tools": [{"type": "function", "function": {"name": "f", "description": "d"}}],
            },
            "user text a, assistant reasoning b, assistant arguments [1], tool text c, "
            "system text d",
        ),
        (
            {
                "instructions": "a",
                "input": [
                    {"role": "user", "content": [{"type": "input_text", "text": "b"}]},
                    {"type": "function_call", "name": "f", "arguments": "{}"},
                    {"type": "function_call_output", "output": "c"},
                ],
                "text": {"format": {"type": "text"}},
                "prompt": {"id": "p", "variables": {"x": "d"}},
            },
            "system text a, user text b, assistant arguments {}, tool text c, user text d",
        ),
        (
            {
                "system": [{"type": "text", "text": "a"}],
                "messages": [
                    {"role": "assistant", "content": [{"type": "tool_use", "input": {"x": 1}}]},
                    {
                        "role": "user",
                        "content": [
                            {"type": "tool_result", "content": [{"type": "text", "text": "b"}]},
                            {"type": "document", "source": {"type": "text", "data": "c"}},
                            {"type": "image", "source": {"type": "base64", "data": "AAAA"}},
                        ],
                    },
                ],
            },
            'system text a, assistant arguments {"x":1}, tool text b, user text c',
        ),
        ({"prompt": ["a", [1, 2]], "suffix": "b"}, "user text a, user text b"),
        (
            {"query": "a", "documents": ["b", {"text": "c"}]},
            "user text a, user text b, user text c",
        ),
        ({"messages": [None, 3, {"role": {}, "type": [], "content": {"text": 1}}]}, ""),
    ],
)
def test_the_texts_of_a_request(body, expected):
    texts = request_texts(Exchange("POST", Target("other", "/", "/"), body=body))
    assert ", ".join(f"{text.role} {text.kind} {text.value}" for text in texts) == expected


NAMES = ["choices", "delta", "message", "content", "text", "index", "type", "tool_calls", "id"]
NAMES += ["function", "arguments", "input", "finish_reason", "item", "response", "output", "usage"]
NAMES += ["content_block", "partial_json", "output_index", "sequence_number", "stop", "logprobs"]
TYPES = ["content_block_start", "content_block_delta", "content_block_stop", "message_delta"]
TYPES += ["message_start", "tool_use", "response.output_text.delta", "response.output_text.done"]


def odd_value(chance, depth):
    if depth and chance.random() < 0.7:
        members = {name: odd_value(chance, depth - 1) for name in chance.sample(NAMES, 5)}
        return members if chance.random() < 0.7 else list(members.values())[:2]
    return chance.choice([None, True, 0, 1, "", "a", "ab", '{"a', *chance.sample(TYPES, 2)])


async def test_events_of_no_known_shape_break_nothing():
    chance, rewrite = random.Random(0), Rewrite("ab", "#", kinds=EVERYTHING)
    for _ in range(500):
        rewriter, assembler = StreamRewriter(rewrite._new_scanner, EVERYTHING), Assembler()
        for _ in range(6):
            if isinstance(odd := odd_value(chance, 4), dict):
                event = Event(json=odd | {"type": chance.choice([None, *TYPES])})
                assembler.add(event)
                assert (await rewriter.push(event))[-1] is event
        assert all(event.data for event in rewriter.finish())
        assert isinstance(assembler.json, dict)
