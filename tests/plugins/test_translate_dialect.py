import asyncio
import random

import pytest
from llama_cpp import llama_cpp

from harness import CHAT, REQUEST
from tokenweir.config.engine import EngineOptions
from tokenweir.engine.llama.model import Model
from tokenweir_plugins.translate_dialect import gbnf

SCHEMA = {"type": "object"}
FORMAT = {
    "response_format": {
        "type": "json_schema",
        "json_schema": {"name": "response", "schema": SCHEMA, "strict": True},
    }
}
JSON_MODE = {"type": "json_object"}
GBNF = 'root ::= "a"'


@pytest.mark.parametrize(
    ("dialect", "sent", "expected"),
    [
        (
            "vllm",
            {
                "guided_json": SCHEMA,
                "guided_whitespace_pattern": " ",
                "guided_decoding_backend": "x",
            },
            {"structured_outputs": {"json": SCHEMA, "whitespace_pattern": " "}},
        ),
        ("vllm", {"guided_choice": ["a"]}, {"structured_outputs": {"choice": ["a"]}}),
        ("vllm", {"guided_whitespace_pattern": " ", "guided_choice": []}, {}),
        ("vllm", {"min_tokens": None, "max_tokens": -1, "top_k": 0}, {"top_k": 0}),
        ("vllm-legacy", {"guided_regex": "a", "ignore_eos": None}, {"guided_regex": "a"}),
        ("dynamo", {"nvext": {"ignore_eos": True}}, {"ignore_eos": True}),
        ("sglang", {"guided_json": '{"type": "object"}', "top_k": 0}, FORMAT | {"top_k": -1}),
        ("sglang", {"guided_choice": ["a.b", "c|d e"]}, {"regex": r"(a\.b|c\|d e)"}),
        ("sglang", {"guided_grammar": GBNF}, {"ebnf": GBNF}),
        ("llamacpp", {"repetition_penalty": 1.2}, {"repeat_penalty": 1.2}),
        ("llamacpp", {"guided_json": SCHEMA, "max_tokens": -1}, FORMAT | {"max_tokens": -1}),
        ("llamacpp", {"guided_choice": ['"\n', "é"]}, {"grammar": r'root ::= "\"\x0a" | "é"'}),
        ("llamacpp", {"ignore_eos": True, "min_tokens": 5}, {"ignore_eos": True}),
        ("ollama", {"max_completion_tokens": 5, "ignore_eos": False}, {"max_tokens": 5}),
        ("openai", {"guided_json": SCHEMA, "min_tokens": 0}, {"response_format": JSON_MODE}),
        ("generic", {"nvext": {"guided_regex": "a"}}, {"guided_regex": "a"}),
    ],
)
async def test_fields_arrive_in_the_backends_spelling(proxy, upstream, dialect, sent, expected):
    await (await proxy(backend={"dialect": dialect})).chat(**sent)
    assert upstream.last.json == REQUEST | expected
    assert not upstream.page_requests


@pytest.mark.parametrize(
    ("dialect", "schema"), [("sglang", '{"type": "object"}'), ("llamacpp", SCHEMA)]
)
async def test_completions_spell_a_schema_differently(proxy, upstream, dialect, schema):
    client = await proxy(backend={"dialect": dialect})
    await client.post("/v1/completions", {"prompt": "a", "guided_json": SCHEMA})
    assert upstream.last.json == {"prompt": "a", "json_schema": schema}


@pytest.mark.parametrize(("dialect", "limit"), [("vllm", None), ("sglang", -1)])
async def test_an_unlimited_completion_does_not_become_one_of_16_tokens(
    proxy, upstream, dialect, limit
):
    client = await proxy(backend={"dialect": dialect})
    await client.post("/v1/completions", {"prompt": "a", "max_tokens": -1})
    assert upstream.last.json["max_tokens"] == limit


@pytest.mark.parametrize(
    ("dialect", "path", "sent"),
    [
        ("llamacpp", CHAT, {"min_tokens": 5}),
        ("llamacpp", CHAT, {"min_tokens": 5, "ignore_eos": True, "stop": "x"}),
        ("llamacpp", CHAT, {"guided_regex": "a"}),
        ("llamacpp", CHAT, {"guided_grammar": 'start: "a"'}),
        ("llamacpp", "/v1/messages", {"ignore_eos": True}),
        ("sglang", CHAT, {"guided_whitespace_pattern": " ", "guided_json": SCHEMA}),
        ("vllm-legacy", "/v1/responses", {"guided_regex": "a"}),
        ("sglang", "/v1/responses", {"min_tokens": 5}),
        ("ollama", CHAT, {"ignore_eos": True}),
        ("openai", CHAT, {"guided_choice": ["a"]}),
    ],
)
async def test_a_constraint_that_would_be_ignored_is_a_400(proxy, upstream, dialect, path, sent):
    result = await (await proxy(backend={"dialect": dialect})).post(path, REQUEST | sent)
    field = next(iter(sent))
    assert (result.status, result.error["param"]) == (400, field)
    assert f"Backend up ({dialect}) cannot honour {field}" in result.error["message"]
    assert not upstream.requests


@pytest.mark.parametrize(
    ("owner", "pages", "spelling"),
    [
        ("vllm", {"/version": {"version": "0.36.0"}}, {"structured_outputs"}),
        ("vllm", {"/version": {"version": "0.11.2"}}, {"guided_choice"}),
        ("vllm", {}, {"structured_outputs", "guided_choice"}),
        ("sglang", {}, {"regex"}),
        ("llamacpp", {}, {"grammar"}),
        ("nvidia", {"/metrics": "dynamo_frontend_requests_total 0"}, {"guided_choice"}),
        ("library", {"/api/version": {"version": "0.9.0"}}, None),
        ("someone", {}, {"guided_choice"}),
    ],
)
async def test_a_server_is_identified_once(proxy, upstream, owner, pages, spelling):
    upstream.lists("m", owner=owner)
    upstream.pages |= pages
    client = await proxy()
    await client.chat()
    assert not upstream.page_requests
    first, *_ = await asyncio.gather(*(client.chat(guided_choice=["a"]) for _ in range(5)))
    assert (upstream.last.json.keys() - REQUEST if first.status == 200 else None) == spelling
    assert [seen.path for seen in upstream.page_requests].count("/v1/models") == 1


async def test_a_server_is_identified_again_after_an_outage(proxy, upstream):
    client = await proxy()
    upstream.lists("m", owner="sglang")
    await client.chat(guided_choice=["a"])
    await upstream.stop()
    assert (await client.chat()).status == 502
    upstream.lists("m", owner="llamacpp")
    await upstream.start()
    await client.chat(guided_choice=["a"])
    assert "grammar" in upstream.last.json


async def test_a_failed_identification_is_not_remembered_as_an_unknown_server(proxy, upstream):
    client = await proxy()
    upstream.pages["/v1/models"] = 503
    assert (await client.chat(guided_choice=["a"])).status == 503
    assert (await client.chat(grammar=GBNF)).status == 503
    assert (await client.chat(top_k=5, n=2, response_format=JSON_MODE)).status == 200
    upstream.pages["/v1/models"] = 401
    upstream.replies({"error": "wrong key"}, 401)
    assert (await client.chat(guided_choice=["a"])).status == 401
    upstream.lists("m", owner="llamacpp")
    await client.chat(guided_choice=["a"])
    assert "grammar" in upstream.last.json


async def test_it_runs_after_a_plugin_that_is_listed_later(proxy, upstream, plugin):
    late = plugin("@hookimpl\ndef on_forward(exchange): exchange.body['repetition_penalty'] = 2")
    await (await proxy(["defaults", str(late)], backend={"dialect": "llamacpp"})).chat()
    assert upstream.last.json["repeat_penalty"] == 2


async def test_a_slow_or_refused_probe_is_shared_and_carries_the_clients_headers(proxy, upstream):
    client = await proxy()
    upstream.pages["/v1/models"] = 403
    body, gate = REQUEST | {"top_k": 5}, {"X-Gateway-Key": "k"}
    results = await asyncio.gather(*(client.post(CHAT, body, headers=gate) for _ in range(20)))
    assert {result.status for result in results} == {200}
    (probe,) = upstream.page_requests
    assert probe.headers["X-Gateway-Key"] == "k"
    assert (await client.chat(guided_regex="a")).error["code"] == "dialect_unknown"


async def test_a_replica_that_cannot_be_identified_is_passed_over(proxy, upstream, new_upstream):
    failing = await new_upstream()
    failing.pages["/v1/models"] = 500
    client = await proxy(backend={"url": [failing.url, upstream.url]})
    assert [(await client.chat(ignore_eos=True)).status for _ in range(4)] == [200] * 4


@pytest.mark.parametrize(
    ("grammar", "cause"),
    [
        ('root ::= yes_no\nyes_no ::= "yes" | "no"', "from '_no"),
        ('root ::= "yes"\n  | "no"', "on line 2"),
        ("root ::= 'yes'", "cannot be read"),
        ("root ::= answer", "the rule answer is not defined"),
        ("root ::= (", "not closed"),
        ('root ::= ("z"{1,60} " "){1,60}', "repetitions in all"),
        ('root ::= "z"{2000}', "repetitions in all"),
        ("root ::= <digit>", "by its id"),
        ('root ::= " "? (root "a")', "left-recursive"),
    ],
)
async def test_a_grammar_that_llama_cpp_cannot_read_is_not_sent(proxy, upstream, grammar, cause):
    client = await proxy(backend={"dialect": "llamacpp"})
    for path, field in [(CHAT, "guided_grammar"), (CHAT, "grammar"), ("/infill", "grammar")]:
        result = await client.post(path, REQUEST | {field: grammar})
        assert (result.status, result.error["param"]) == (400, field)
        assert cause in result.error["message"]
    assert not upstream.requests


def test_the_grammar_check_agrees_with_llama_cpp(random_gguf):
    model = Model(random_gguf, EngineOptions("", gpu_layers=0))
    pieces = [
        '"a"',
        '"\\n"',
        "[a-z]",
        r"[^\-]",
        ".",
        "x",
        "x",
        "root",
        "(",
        ")",
        '("b" | x)',
        "|",
        "\n",
    ]
    pieces += [
        "*",
        "+",
        "?",
        "{2}",
        "{0,3}",
        "# note",
        '\nx ::= "c"',
        "'",
        "_",
        r'"\q"',
        "{3000}",
        "{1,60}",
        '("z"{1,60})',
        '""',
        "<think>",
    ]
    chance, verdicts = random.Random(0), []
    for _ in range(4000):
        grammar = "root ::= " + " ".join(chance.choices(pieces, k=chance.randint(1, 5)))
        grammar += chance.choice(['\nx ::= "d" x?', "\nx ::= [0-9]", ""])
        sampler = llama_cpp.llama_sampler_init_grammar(
            model.vocabulary.handle, grammar.encode(), b"root"
        )
        try:
            accepted = bool(gbnf.checked(grammar))
        except ValueError:
            accepted = False
        assert sampler or not accepted, grammar
        verdicts.append((accepted, bool(sampler)))
        if sampler:
            llama_cpp.llama_sampler_free(sampler)
    # The check is for older builds too, and for rules that llama.cpp happens not to reach.
    assert gbnf.checked('root ::= "z" (ws | "x")*\nws ::= " "*')
    assert verdicts.count((False, True)) < 20 < 400 < verdicts.count((True, True))
