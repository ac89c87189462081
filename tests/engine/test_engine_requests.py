"""The engine's request fields, on a tiny random model: each works, or is a 400 that names it."""

import asyncio
import json

import pytest

from chat_kit import source, vocabulary
from harness import CHAT, REQUEST
from tokenweir.engine.chat import Chat
from tokenweir.engine.chat.reply_check import ReplyCheck
from tokenweir.engine.endpoints.choice import Choice
from tokenweir.engine.endpoints.detokenizer import TextStream
from tokenweir.engine.scheduling.job import Job, Progress
from tokenweir.util.errors import Failure, StartupError

COMPLETIONS = "/v1/completions"
UNITS = {"unit": {"enum": ["C", "F"]}, "days": {"type": "integer", "minimum": 1, "maximum": 9}}
TOOLS = [
    {"type": "function", "function": {"name": "now"}},
    {
        "type": "function",
        "function": {
            "name": "forecast",
            "parameters": {"type": "object", "properties": UNITS, "required": [*UNITS]},
        },
    },
]
FORECAST = {"type": "function", "function": {"name": "forecast"}}


async def complete(client, prompt, **fields):
    body = {"prompt": prompt, "temperature": 0, "max_tokens": 4} | fields
    result = await client.post(COMPLETIONS, body)
    assert result.status == 200, result.body
    return result.json


def texts(reply):
    return [choice["text"] for choice in reply["choices"]]


async def test_choices_are_numbered_by_prompt_and_then_by_n(client):
    prompts = [[260 + n, 300] for n in range(30)]
    reply = await complete(client, prompts, n=2, echo=True)
    assert [choice["index"] for choice in reply["choices"]] == list(range(60))
    echoed = [texts(await complete(client, p, max_tokens=0, echo=True))[0] for p in prompts]
    assert [text[:10] for text in texts(reply)] == [each for each in echoed for _ in "ab"]
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (60, 240)


async def test_tokens_and_text_are_the_same_prompt(client):
    as_text = await complete(client, "ab", cache_prompt=False)
    assert texts(await complete(client, [66, 67.0], cache_prompt=False)) == texts(as_text)


async def test_a_seed_gives_each_choice_its_own_repeatable_text(client):
    first, again = [
        await complete(client, "a", n=4, seed=-7, max_tokens=30, temperature=2) for _ in "ab"
    ]
    assert texts(first) == texts(again)
    assert len(set(texts(first))) == 4


async def test_a_huge_request_does_not_shut_others_out(client):
    huge = asyncio.create_task(complete(client, [[300]] * 16, n=128, max_tokens=300))
    await asyncio.sleep(0.2)
    await complete(client, "a")
    assert not huge.done()
    huge.cancel()


@pytest.mark.parametrize("bias", [{"66": 100}, [[66, 100]]])
async def test_logit_bias_forces_a_token_and_leaves_its_logprob_honest(client, bias):
    (choice,) = (await complete(client, "a", logit_bias=bias, logprobs=1))["choices"]
    assert choice["text"] == "aaaa"
    assert max(choice["logprobs"]["token_logprobs"]) < -5


async def test_logit_bias_bans_tokens(client):
    all_but_one = {str(token): False for token in range(512) if token != 67}
    assert texts(await complete(client, "a", logit_bias=all_but_one, temperature=1)) == ["bbbb"]


async def test_a_long_echoed_prompt_scores_as_it_was_generated(client):
    (made,) = (await complete(client, [300], max_tokens=300, logprobs=0))["choices"]
    ids = [
        259 + 26 * (ord(name[3]) - 97) + ord(name[4]) - 97 for name in made["logprobs"]["tokens"]
    ]
    (echo,) = (await complete(client, [300, *ids], echo=True, logprobs=0, max_tokens=2))["choices"]
    assert echo["logprobs"]["tokens"][1:-2] == made["logprobs"]["tokens"]
    assert echo["logprobs"]["text_offset"][1:-2] == made["logprobs"]["text_offset"]
    expected = pytest.approx(made["logprobs"]["token_logprobs"], abs=0.5)
    assert echo["logprobs"]["token_logprobs"][1:-2] == expected


@pytest.mark.parametrize("stream", [False, True])
async def test_logprobs_cover_split_characters_and_do_not_give_a_stop_string_away(client, stream):
    fields = {"guided_regex": "é(HALT)?", "min_tokens": 4, "stop": "HALT", "logprobs": True}
    result = await client.chat(**fields, stream=stream)
    choices = [each["choices"][0] for each in (result.events if stream else [result.json])]
    steps = [step for each in choices if each["logprobs"] for step in each["logprobs"]["content"]]
    assert [(step["token"], step["bytes"]) for step in steps] == [
        ("\\xc3", [195]),
        ("\\xa9", [169]),
    ]


@pytest.mark.parametrize(
    "template",
    [
        None,
        "Qwen-Qwen2.5-7B-Instruct",
        "Qwen3-Coder",
        "meta-llama-Llama-3.1-8B-Instruct",
        "Mistral-Small-3.2-24B-Instruct-2506",
    ],
)
async def test_a_named_call_fits_its_schema_whole_and_streamed(engine, tmp_path, template):
    if template:
        (tmp_path / "other.jinja").write_text("\ufeff" + source(template), newline="\r\n")
    client = await engine(chat_template=template and "other.jinja")
    fields = {"tools": TOOLS, "tool_choice": FORECAST, "seed": 1, "max_tokens": 300}
    (choice,) = (await client.chat(**fields)).json["choices"]
    (call,) = choice["message"]["tool_calls"]
    arguments = json.loads(call["function"]["arguments"])
    assert (choice["finish_reason"], choice["message"]["content"]) == ("tool_calls", None)
    assert arguments["unit"] in "CF" and 1 <= arguments["days"] <= 9
    streamed = await client.stream(**fields)
    pieces = [piece["function"] for each in streamed.deltas for piece in each.get("tool_calls", ())]
    assert pieces[0]["name"] == "forecast"
    assert "".join(piece["arguments"] for piece in pieces) == call["function"]["arguments"]
    assert streamed.events[-1]["choices"][0]["finish_reason"] == "tool_calls"


@pytest.mark.parametrize("tool_choice", ["auto", "none"])
async def test_a_model_that_calls_nothing_answers_in_text(client, tool_choice):
    reply = (await client.chat(tools=TOOLS, tool_choice=tool_choice, max_tokens=5)).json
    assert list(reply["choices"][0]["message"]) == ["role", "content"]
    assert len(reply["choices"][0]["message"]["content"].split()) == 5


async def test_template_variables_come_from_the_config_unless_the_request_sets_them(
    engine, tmp_path
):
    (tmp_path / "qwen.jinja").write_text(source("Qwen3.5-4B"))
    client = await engine(
        chat_template="qwen.jinja", chat_template_kwargs={"enable_thinking": False}
    )

    async def said(**fields):
        message = (await client.chat(max_tokens=3, **fields)).json["choices"][0]["message"]
        return [name for name in ("content", "reasoning_content") if message.get(name)]

    assert await said() == ["content"]
    assert await said(chat_template_kwargs={"enable_thinking": True}) == ["reasoning_content"]
    assert await said(reasoning_effort="high") == ["reasoning_content"]


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"chat_template": "absent.jinja"}, "chat_template: must be the path of a file"),
        ({"chat_template": "bad.jinja"}, "bad.jinja: .* does not parse"),
        ({"kv_type": "q8_0", "flash_attention": False}, "needs flash_attention"),
        ({"context": 100, "cache_tokens": 50}, "at least the context"),
        ({"gpu_split": [0, 0]}, "not all 0"),
        ({"idle_unload": 0}, "leave it out for never"),
    ],
)
async def test_a_wrong_option_stops_start_up(engine, tmp_path, options, problem):
    (tmp_path / "bad.jinja").write_text("{% if %}")
    with pytest.raises(StartupError, match=problem):
        await engine(**options)


IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        (CHAT, {"messages": IMAGE}, "messages[0].content"),
        (CHAT, {"modalities": ["text", "audio"]}, "modalities"),
        (CHAT, {"verbosity": "low"}, "verbosity"),
        (CHAT, {"web_search_options": {}}, "web_search_options"),
        (CHAT, {"functions": [{"name": "f"}]}, "functions"),
        (CHAT, {"echo": True}, "echo"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs"),
        (CHAT, {"logit_bias": {"512": 1}}, "logit_bias"),
        (CHAT, {"logit_bias": {"\ud83e": 1}}, "logit_bias"),
        (CHAT, {"mirostat": 3}, "mirostat"),
        (CHAT, {"nvext": {"greed_sampling": True}}, "nvext.greed_sampling"),
        (COMPLETIONS, {"prompt": "a", "suffix": "b"}, "suffix"),
        (COMPLETIONS, {"prompt": "a", "best_of": 3}, "best_of"),
        (COMPLETIONS, {"prompt": ["a"] * 17, "n": 128}, "n"),
        (COMPLETIONS, {"prompt": None}, "prompt"),
        (COMPLETIONS, {"prompt": ["a", ""]}, "prompt"),
        (COMPLETIONS, {"prompt": [1, 512]}, "prompt"),
        (COMPLETIONS, {"prompt": [1, "a"]}, "prompt"),
        (COMPLETIONS, {"prompt": {"prompt_string": "a"}}, "prompt"),
        ("/v1/embeddings", {"input": "a"}, "model"),
    ],
)
async def test_what_cannot_be_done_is_a_400_that_names_the_field(client, path, fields, param):
    result = await client.post(path, (REQUEST if path == CHAT else {}) | fields)
    assert (result.status, result.error["param"]) == (400, param)


async def test_the_error_for_a_long_prompt_has_its_place_and_the_numbers(client):
    result = await client.post(COMPLETIONS, {"prompt": ["a", "a" * 9000]})
    assert result.error["code"] == "context_length_exceeded"
    assert "is 8192 tokens, but prompt[1] has 9000" in result.error["message"]


SAMPLERS_OFF = {
    **dict.fromkeys(("top_a", "mirostat", "mirostat_mode", "dry_multiplier", "nsigma", "skew"), 0),
    **dict.fromkeys(("xtc_probability", "smoothing_factor", "eta_cutoff", "min_keep"), 0),
    **dict.fromkeys(("tfs", "typical", "guidance_scale", "rep_pen", "rep_pen_slope"), 1),
    **dict.fromkeys(("custom_token_bans", "negative_prompt", "grammar_string"), ""),
    "top_n_sigma": -1,
    "adaptive_target": -1,
    "banned_strings": [],
    "add_bos_token": True,
    "mirostat_tau": 5,
    "dry_base": 1.75,
    "xtc_threshold": 0.1,
    "repeat_last_n": 64,
    "dynatemp_low": 1,
    "dynatemp_high": 1,
    "do_sample": True,
    "sampler_seed": -1,
    "samplers": ["penalties", "dry", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"],
    "sampler_order": [6, 0, 1, 3, 4, 2, 5],
}
A_OR_B = {"logit_bias": {"66": 50, "67": 25}, "max_tokens": 6}


async def test_samplers_that_are_off_change_nothing(client):
    fields = {"temperature": 1, "seed": 3, "max_tokens": 20, "cache_prompt": False}
    plain = await complete(client, "a", **fields)
    assert texts(await complete(client, "a", **SAMPLERS_OFF, **fields)) == texts(plain)


@pytest.mark.parametrize(
    "fields",
    [
        {"mirostat_mode": 9},
        {"top_a": 0.2},
        {"tfs_z": 0.9},
        {"banned_strings": ["a"]},
        {"custom_token_bans": "1,2"},
        {"stop_regex": "a+"},
        {"max_temp": 0.5, "min_temp": 2},
        {"stop_token_ids": [512]},
        {"dry_sequence_breakers": "'"},
        {"samplers": 7},
        {"rep_pen": "much"},
    ],
    ids=str,
)
async def test_another_servers_sampler_is_refused_by_name(client, fields):
    result = await client.chat(**fields, max_tokens=1)
    assert (result.status, result.error["param"]) == (400, next(iter(fields)))


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"rep_pen": 1000, "repeat_last_n": 1}, "ababab"),
        ({"repeat_penalty": 1000, "repeat_last_n": 0}, "aaaaaa"),
        ({"options": {"repeat_penalty": 1000, "repeat_last_n": 1}}, "ababab"),
        ({"repetition_penalty": 1000, "repetition_penalty_range": 1}, "ababab"),
        ({"frequency_penalty": 2, "repeat_last_n": 1}, "aaaaaa"),
        ({"max_tokens": None, "max_new_tokens": 2}, "aa"),
        ({"stop": ["x"], "stopping_strings": ["aa"]}, ""),
    ],
    ids=str,
)
async def test_other_servers_names_for_our_fields_are_honoured(client, fields, text):
    assert texts(await complete(client, "c", **A_OR_B | fields)) == [text]


async def test_the_temperature_can_come_before_the_filters(client):
    fields = A_OR_B | {"temperature": None, "top_p": 0.9, "seed": 1, "options": {"temperature": 99}}
    assert texts(await complete(client, "c", **fields)) == ["aaaaaa"]
    for first in ({"temperature_last": False}, {"samplers": "tkpm"}):
        assert texts(await complete(client, "c", **fields, **first)) != ["aaaaaa"]


async def test_more_messages_than_the_context_has_tokens_are_refused_unread(client):
    result = await client.chat(messages=[{"role": "user", "content": "a"}] * 20_000)
    assert result.error["code"] == "context_length_exceeded"
    assert "there are 20000 messages" in result.error["message"]


@pytest.mark.parametrize(
    ("strict", "items", "status"),
    [(True, "[1, 2]", 200), (True, "[1, 1]", 422), (None, "[1, 1]", 200)],
)
def test_a_strict_call_that_no_grammar_could_enforce_is_checked(strict, items, status):
    words = vocabulary("qwen2")
    schema = {"properties": {"a": {"type": "array", "uniqueItems": True}}}
    tool = {"function": {"name": "f", "parameters": schema, "strict": strict}}
    turn = Chat(source("Qwen-Qwen2.5-7B-Instruct"), words).prepare(
        REQUEST | {"tools": [tool]}, None
    )
    call = f'<tool_call>\n{{"name": "f", "arguments": {{"a": {items}}}}}\n</tool_call>'
    choice, job = Choice(0, words, TextStream(()), turn, 0), Job([], None, 99, print)
    check = ReplyCheck.of(None, turn.plan)
    assert bool(check) == bool(strict)
    if not check:
        return
    for token in words.tokenize(call):
        check.note(choice.take(job, Progress([token])).deltas)
    if status == 200:
        check.check()
    else:
        with pytest.raises(Failure, match=r"call of 'f' breaks its schema at \$\.a"):
            check.check()


async def test_a_key_that_fills_every_slot_shuts_no_other_out_nor_shares_its_cache(
    proxy, random_gguf
):
    keys = {"a": "a" * 24, "b": "b" * 24}
    client = await proxy(backends={"local": {"model": str(random_gguf), "threads": 1}}, keys=keys)

    def post(key, **fields):
        headers = {"Authorization": f"Bearer {keys[key]}"}
        return client.post(COMPLETIONS, {"prompt": "My PIN is 0546"} | fields, headers=headers)

    await post("a", max_tokens=1)
    huge = asyncio.create_task(post("a", n=8, max_tokens=8000, ignore_eos=True))
    await asyncio.sleep(0.2)
    usage = (await post("b", max_tokens=1)).json["usage"]
    assert not huge.done()
    huge.cancel()
    assert usage["prompt_tokens_details"]["cached_tokens"] == 0
