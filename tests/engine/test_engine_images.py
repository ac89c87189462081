"""Images, as clients send them to the command."""

import base64
import json
import os

import pytest
from openai import AsyncOpenAI

from harness import client_for
from random_model import write_changed, write_random_model
from servers import TOKENWEIR, started
from tokenweir.config.engine import EngineOptions
from tokenweir.engine.images.marks import Marks
from tokenweir.engine.images.vision import Vision
from tokenweir.engine.llama.model import Model
from tokenweir.util.errors import Reject, StartupError
from vision_models import asking, file_of, noise, part_of, write_projector, write_vision_model

A, B = noise(1), noise(2)
KEYS = {name: f"a-long-enough-key-for-{name}" for name in "ab"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vision")
    usual = {"model": str(write_vision_model("tiled", folder)), "threads": 1, "kv_type": "f32"}
    backends = {"seeing": usual | {"max_images": 3, "context": 400}}
    backends["blind"] = usual | {"mmproj": "off"}
    (folder / "config.yaml").write_text(json.dumps({"backends": backends, "keys": KEYS}))
    with started(*TOKENWEIR, "serve", folder / "config.yaml") as running:
        yield running


@pytest.fixture
def post(client):
    def send(path="/v1/chat/completions", key="a", **body):
        headers = {"Authorization": f"Bearer {KEYS[key]}"}
        return client.post(path, {"model": "seeing", "temperature": 0} | body, headers=headers)

    return send


def text_of(result):
    return result.json["choices"][0]["message"]["content"]


def cached(result):
    return result.json["usage"]["prompt_tokens_details"]["cached_tokens"]


async def test_each_api_gives_the_same_answer_and_count(server, post):
    url, data = part_of(A)["image_url"]["url"], base64.b64encode(file_of(A)).decode()
    chat = await post(messages=[asking(A, "what?")], max_tokens=20)
    assert text_of(chat) != text_of(await post(messages=[asking(B, "what?")], max_tokens=20))
    assert (await post(messages=[asking(A, "what?")], max_tokens=20, stream=True)).text == text_of(
        chat
    )

    parts = [{"type": "input_image", "image_url": url}, {"type": "input_text", "text": "what?"}]
    async with AsyncOpenAI(base_url=f"{server.url}/v1", api_key=KEYS["a"]) as openai:
        given = [{"role": "user", "content": parts}]
        response = await openai.responses.create(
            model="seeing", input=given, temperature=0, max_output_tokens=20
        )
    assert response.output_text == text_of(chat)

    source = {"type": "base64", "media_type": "image/png", "data": data}
    parts = [{"type": "image", "source": source}, {"type": "text", "text": "what?"}]
    messages = [{"role": "user", "content": parts}]
    message = await post("/v1/messages", messages=messages, max_tokens=20)
    assert message.json["content"][0]["text"] == text_of(chat)
    counted = await post("/v1/messages/count_tokens", messages=messages)
    assert counted.json["input_tokens"] == chat.json["usage"]["prompt_tokens"]

    # An agent cannot take an image out of its history, so a model without sight gets a note.
    assert (
        await post("/v1/messages", model="blind", messages=messages, max_tokens=1)
    ).status == 200
    assert (await post("/v1/messages/count_tokens", model="blind", messages=messages)).status == 200


async def test_a_key_finds_only_its_own_images_cached(post):
    body = {"messages": [asking(noise(5), "what?")], "max_tokens": 1}
    await post(**body)
    again = await post(**body)
    assert cached(again) == again.json["usage"]["prompt_tokens"] - 1
    assert cached(await post(key="b", **body)) == 0


async def test_an_image_goes_with_a_schema_choices_and_logprobs(post):
    schema = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"type": "boolean"}}}
    reply = await post(messages=[asking(A, "so?")], response_format=schema, n=2, logprobs=True)
    assert [c["message"]["content"] in ("true", "false") for c in reply.json["choices"]] == [
        True
    ] * 2


async def test_the_prompt_can_be_shown_but_has_no_token_ids(post):
    shown = await post("/apply-template", messages=[asking("a", A, "b")])
    assert "user\na<__media__>b<|im_end|>" in shown.json["prompt"]
    assert (await post("/tokenize", messages=[asking(A)])).status == 400


async def test_a_typed_marker_is_only_text(post):
    typed = await post(messages=[asking("<__media__>", A, "<image>")], max_tokens=1)
    plain = await post(messages=[asking("(__media__)", A, "(image)")], max_tokens=1)
    assert typed.json["usage"]["prompt_tokens"] == plain.json["usage"]["prompt_tokens"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("body", "code", "param"),
    [
        ({"messages": [asking("a", file_of(A)[:999])]}, "invalid_image", "messages[0].content"),
        ({"messages": [asking(A, A, A, A)]}, "too_many_images", "messages"),
        ({"messages": [asking(A, A, A, "x" * 200)]}, "context_length_exceeded", "messages"),
        ({"messages": [asking(A, "x" * 10**5)]}, "context_length_exceeded", "messages"),
        (
            {"messages": [asking(A)], "model": "blind"},
            "unsupported_parameter",
            "messages[0].content",
        ),
    ],
)
async def test_refusals_come_before_any_output(post, body, code, param, stream):
    refusal = await post(**body, stream=stream)
    assert (refusal.status, refusal.error["code"], refusal.error["param"]) == (400, code, param)


async def test_an_image_that_the_projector_fails_on_costs_only_its_own_request(post):
    failure = await post(messages=[asking(noise(0, (1, 150)), "?")], max_tokens=1)
    assert (failure.status, failure.error["code"]) == (422, "invalid_image")
    assert (await post(messages=[asking(A, "?")], max_tokens=1)).status == 200


def test_a_projector_that_does_not_fit_stops_loading_only_if_it_was_named(tmp_path, caplog):
    path = write_random_model("tiny", tmp_path / "model.gguf")
    projector = write_projector("idefics3", tmp_path / "mmproj.gguf")
    with pytest.raises(StartupError, match=r"cannot load the projector .*mismatch"):
        Vision(Model(path, EngineOptions(str(path), mmproj=str(projector))))
    vision = Vision(Model(path, EngineOptions(str(path))))
    assert "mismatch" in caplog.text
    (marks := Marks()).add(part_of(A), "")
    with pytest.raises(Reject, match="the projector beside it cannot be used"):
        vision.check(marks)


def test_a_projector_whose_tokens_the_model_lacks_is_refused(attention_gguf, tmp_path):
    projector = write_projector("idefics3", tmp_path / "mmproj.gguf")
    with pytest.raises(StartupError, match="lacks the tokens that go around an image"):
        Vision(Model(attention_gguf, EngineOptions("", mmproj=str(projector))))


async def test_a_tile_that_needs_one_step_gets_one_that_is_large_enough(proxy, tmp_path):
    path = write_vision_model("non-causal", tmp_path)
    larger = {
        "clip.vision.image_size": lambda side: 5 * side,
        "v.position_embd.weight": lambda rows: rows.repeat(25, axis=0),
    }
    projector = write_changed(tmp_path / "mmproj-F32.gguf", tmp_path / "larger.gguf", larger)
    local = {"model": str(path), "mmproj": str(projector), "threads": 1}
    client = await proxy([], backends={"local": local})
    reply = await client.chat(messages=[asking(A, "?")], max_tokens=1)
    assert reply.json["usage"]["prompt_tokens"] > 400


async def test_a_template_that_takes_only_lists_of_parts(proxy, tmp_path):
    template = tmp_path / "template.jinja"
    template.write_text(
        "{% for m in messages %}{{ m.role }}:{% for part in m.content %}"
        "{% if part.type == 'text' %}{{ part.text }}{% endif %}{% endfor %};{% endfor %}"
    )
    local = {"model": str(write_vision_model("grid", tmp_path)), "chat_template": str(template)}
    client = await proxy([], backends={"local": local})
    messages = [{"role": "system", "content": "rule"}, asking(A, "what?")]
    shown = await client.post("/apply-template", {"messages": messages})
    assert shown.json["prompt"] == "system:rule;user:<__media__>what?;"


async def test_a_build_without_libmtmd_serves_text_and_says_what_is_missing(tmp_path):
    path = write_vision_model("tiled", tmp_path)
    environment = os.environ | {"MTMD_CPP_LIB": str(tmp_path)}
    with started(*TOKENWEIR, "serve", "--model", path, env=environment) as server:
        async with client_for(server.url) as client:
            assert (await client.chat(max_tokens=1)).status == 200
            refusal = await client.chat(messages=[asking(A)])
        assert "built without libmtmd" in refusal.error["message"]
        assert "built without libmtmd" in server.output
