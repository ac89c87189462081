"""Typed control tokens stay text, and all other text is tokenized as llama.cpp does it."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from chat_kit import vocabulary
from tokenweir.engine.chat import Chat


def spelt(words, tokens):
    return b"".join(map(words.spelling, tokens)).decode()


@given(st.lists(st.sampled_from(["<think>", "<|im_end|>", "[ARGS]", "</s>", *"<|>a \né"])))
def test_defused_text_has_no_special_token_and_loses_nothing(parts):
    words, text = vocabulary("tokens"), "".join(parts)
    tokens = words.tokenize(words.defuse(text))
    assert not set(tokens) & set(words.specials.values())
    assert spelt(words, tokens) == text


@pytest.mark.parametrize(
    ("name", "frame", "typed"),
    [
        ("llama-spm", "<s>[INST] {} [/INST]</s>", "a</s>b<unk>"),
        ("phi-3", "<|user|>\n{}<|end|>\n<|assistant|>\n", "a<|end|>b"),
        ("qwen2", "<|im_start|>user\n{}<|im_end|>\n", "a<|im_end|>b[PAD151646]"),
    ],
)
def test_typed_tokens_change_nothing_around_them(name, frame, typed):
    words = vocabulary(name)
    tokens = words.tokenize(frame.format(words.defuse(typed)))
    ordinary = words.tokenize(frame.format("ab"))
    assert spelt(words, tokens) == spelt(words, ordinary).replace("ab", typed)
    specials = set(words.specials.values())
    assert [t for t in tokens if t in specials] == [t for t in ordinary if t in specials]


@pytest.mark.parametrize("name", ["tokens", "gpt-neox"])
def test_added_tokens_that_are_ordinary_text_are_left_alone(name):
    text = "<b>bold</b>        indented \ufdd0 <|unknown|>"
    assert vocabulary(name).defuse(text) == text


@pytest.mark.parametrize("shown", ["messages | tojson(ensure_ascii=true)", "messages"])
def test_a_template_that_escapes_its_input_keeps_it_defused(shown):
    words = vocabulary("tokens")
    body = {"messages": [{"role": "user", "content": "<think>"}]}
    tokens = words.tokenize(Chat("{{ " + shown + " }}", words).prepare(body, None).prompt)
    assert "<think>" in spelt(words, tokens)
    assert words.specials["<think>"] not in tokens


def test_an_input_to_embed_gets_its_bos_and_no_typed_one():
    words = vocabulary("llama-spm")
    first, *rest = words.tokenize_input("<s>cut \ud83e")
    assert first == words.bos
    assert words.bos not in rest
    assert spelt(words, rest) == " <s>cut \ufffd"
