"""Tokenizing and counting on the engine, and the paths that it answers on."""

import pytest

from chat_kit import vocabulary
from harness import CHAT, REQUEST
from tokenweir.engine.chat import Chat
from tokenweir.engine.endpoints.prompts import PromptReader
from tokenweir.engine.endpoints.tokenize import Tokenizer
from tokenweir.util.errors import Reject

TOOL = {"name": "now", "description": "The time.", "parameters": {"type": "object"}}


def tokenizer(name):
    words = vocabulary(name)
    return Tokenizer(words, PromptReader(words, 512, words.tokenize))


def test_each_servers_clients_get_their_own_defaults():
    llama = tokenizer("llama-spm")
    assert llama.tokenize({"content": "Hello"})["tokens"] == [15043]
    assert llama.tokenize({"content": ["Hello", 7], "add_special": True})["tokens"] == [1, 15043, 7]
    assert llama.tokenize({"prompt": "Hello", "return_token_strs": True}) == {
        "tokens": [1, 15043],
        "count": 2,
        "max_model_len": 512,
        "token_strs": ["<s>", "▁Hello"],
    }
    assert llama.tokenize({"prompt": "", "add_special_tokens": False})["tokens"] == []
    assert llama.detokenize({"tokens": [15043]}) == {"content": " Hello", "prompt": "Hello"}


@pytest.mark.parametrize("name", ["llama-spm", "qwen2"])
def test_a_long_text_has_the_tokens_that_it_would_have_in_one_piece(name):
    words, text = vocabulary(name), "Héllo 你好\n<s> a</s><|im_start|>user  b" * 400
    assert words.encode(text, add_special=True) == words._tokenize(text, add_special=True)


async def test_text_goes_to_tokens_and_back(client):
    text = "<|im_start|>é\x00"
    reply = (await client.post("/tokenize", {"content": text, "with_pieces": True})).json
    assert [each["piece"] for each in reply["tokens"]] == ["<|im_start|>", [195], [169], "\x00"]
    tokens = [each["id"] for each in reply["tokens"]]
    assert (await client.post("/v1/detokenize", {"tokens": tokens})).json["content"] == text
    as_text = await client.post("/tokenize", {"content": text, "parse_special": False})
    assert as_text.json["count"] == len(text.encode())


async def test_a_chats_prompt_is_shown_and_tokenized_as_it_is_answered(client):
    body = {"messages": [{"role": "user", "content": "a<|im_end|>"}]}
    prompt = (await client.post("/apply-template", body)).json["prompt"]
    assert prompt == "<|im_start|>user\na<|im_end|><|im_end|>\n<|im_start|>assistant\n"
    tokens = (await client.post("/tokenize", body)).json["tokens"]
    assert tokens.count(1) == 1  # What the user typed stays text.
    assert len(tokens) == (await client.chat(**body, max_tokens=1)).json["usage"]["prompt_tokens"]


@pytest.mark.parametrize("base", ["", "/v1", "/v1/v1"])
@pytest.mark.parametrize(
    ("path", "counting", "body"),
    [
        (
            "/messages",
            "/count_tokens",
            REQUEST | {"system": "Be brief.", "tools": [{"name": "now", "input_schema": {}}]},
        ),
        (
            "/responses",
            "/input_tokens",
            {
                "model": "m",
                "input": "a",
                "instructions": "b",
                "tools": [TOOL | {"type": "function"}],
            },
        ),
    ],
)
async def test_a_count_is_what_the_answer_is_charged(client, base, path, counting, body):
    limit = {"max_tokens": 1} if path == "/messages" else {"max_output_tokens": 16}
    usage = (await client.post(base + path, body | limit)).json["usage"]
    counted = (await client.post(base + path + counting, body)).json["input_tokens"]
    assert counted == usage["input_tokens"] + usage.get("cache_read_input_tokens", 0)


async def test_a_prompt_far_beyond_the_context_is_counted_exactly(client):
    async def count(text):
        body = {"model": "m", "messages": [{"role": "user", "content": text}]}
        return await client.post("/v1/messages/count_tokens", body)

    short, long = await count("a"), await count("zq " * 50_000 + "é" * 50_000 + "a")
    assert long.json["input_tokens"] - short.json["input_tokens"] == 200_000


@pytest.mark.filterwarnings("ignore:Sending a large body")
async def test_megabytes_are_estimated_so_that_an_agent_learns_to_compact(client):
    text = "zq " * 10**6 + "é" * 10**6
    body = {"model": "m", "messages": [{"role": "user", "content": text}]}
    counted = (await client.post("/v1/messages/count_tokens", body)).json["input_tokens"]
    assert counted == pytest.approx(4 * 10**6, rel=0.02)


def test_megabytes_are_refused_unread():
    qwen, text = tokenizer("qwen2"), "é" * (2**21 + 1)
    with pytest.raises(Reject, match="prompt comes to 4194306 bytes, and at most 4194304"):
        qwen.tokenize({"prompt": text})
    with pytest.raises(Reject, match="tokens comes to"):
        qwen.detokenize({"tokens": vocabulary("qwen2").encode(" " * 128) * 2**16})


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        ("/tokenize", {}, "content"),
        ("/tokenize", {"content": {"a": 1}}, "content"),
        ("/tokenize", {"content": ["a", 512]}, "content"),
        ("/detokenize", {}, "tokens"),
        ("/detokenize", {"tokens": [3, -1]}, "tokens"),
        ("/detokenize", {"tokens": [512]}, "tokens"),
        ("/detokenize", {"tokens": ["a"]}, "tokens"),
        ("/apply-template", {}, "messages"),
    ],
)
async def test_bad_input_is_a_400_that_names_the_field(client, path, body, param):
    result = await client.post(path, body)
    assert (result.status, result.error["param"]) == (400, param)


@pytest.mark.parametrize("stream", [False, True])
async def test_completions_need_no_v1(client, stream):
    body = {"model": "m", "prompt": "a", "max_tokens": 2, "stream": stream}
    result = await client.post("/completions", body)
    assert (result.events[-1] if stream else result.json)["choices"][0]["finish_reason"] == "length"


@pytest.mark.parametrize(
    ("path", "body"),
    [
        *((path, {"input": "a"}) for path in ("/v1/embeddings", "/embeddings", "/v1/moderations")),
        ("/v1/rerank", {"query": "a", "documents": ["b"]}),
        ("/infill", {"input_prefix": "a", "input_suffix": "b"}),
        ("/v1/completions", {"prompt": "a", "suffix": "b"}),
        ("/v1/audio/speech", {"input": "a"}),
        ("/v1/images/generations", {"prompt": "a"}),
        (CHAT, REQUEST | {"top_a": 0.5}),
    ],
)
async def test_every_missing_feature_is_the_same_error(client, path, body):
    result = await client.post(path, {"model": "m"} | body)
    assert (result.status, result.error["code"]) == (400, "unsupported_parameter")


def test_so_is_chat_on_a_model_without_a_template():
    with pytest.raises(Reject) as refused:
        Chat(None, vocabulary("qwen2")).prepare(REQUEST, None)
    assert (refused.value.status, refused.value.code) == (400, "unsupported_parameter")
