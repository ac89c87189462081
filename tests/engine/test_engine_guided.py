"""Structured output. A random model knows no format, so only the constraint can make one hold."""

import asyncio
import json
import re

import jsonschema
import openai
import pydantic
import pytest

from harness import SMALL_MODEL
from servers import TOKENWEIR, started

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 12},
        "age": {"type": "integer", "minimum": 18, "maximum": 99},
        "pets": {"type": "array", "items": {"$ref": "#/$defs/pet"}, "maxItems": 3},
        "code": {"anyOf": [{"type": "string", "pattern": "^[A-Z]{2}\\d$"}, {"type": "null"}]},
    },
    "required": ["name", "age", "pets", "code"],
    "additionalProperties": False,
    "$defs": {"pet": {"enum": ["cat", "chó", "🐢", 7]}},
}
INT64 = {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}
AS_FORMAT = {"type": "json_schema", "json_schema": {"name": "person", "schema": PERSON}}
ALWAYS_A = {"type": "object", "required": ["a"]}
SUM = r"\d{1,3}( [+-] \d{1,3}){2}"
GBNF = 'root ::= number (" " [+\\u002d] " " number){2} # a sum\nnumber ::= [0-9]{1,3}'
LARK = 'start: NUMBER (" " ("+" | "-") " " NUMBER)~2\nNUMBER: /[0-9]{1,3}/'
CHOICES = ["yes", 'say "no"', "n/a\n", "vielleicht 🤷", "yes, but"]
OFF = {"guided_json": {}, "json_schema": {}, "guided_grammar": "", "grammar": "\n"}
OFF |= {"guided_regex": "", "guided_choice": [], "structured_outputs": {"regex": ""}}


def is_person(text):
    return jsonschema.Draft202012Validator(PERSON).is_valid(json.loads(text))


def is_sum(text):
    return re.fullmatch(SUM, text, re.ASCII)


CONSTRAINTS = [
    ({"guided_json": PERSON}, is_person),
    ({"guided_json": json.dumps(PERSON)}, is_person),
    ({"nvext": {"guided_json": PERSON}}, is_person),
    ({"response_format": AS_FORMAT}, is_person),
    ({"json_schema": PERSON}, is_person),
    ({"structured_outputs": {"json": PERSON}}, is_person),
    ({"guided_regex": SUM}, is_sum),
    ({"guided_grammar": GBNF}, is_sum),
    ({"guided_grammar": LARK}, is_sum),
    ({"grammar": GBNF}, is_sum),
    ({"guided_choice": CHOICES}, CHOICES.__contains__),
    ({"grammar": GBNF, "grammar_string": GBNF}, is_sum),
    ({"regex_pattern": SUM}, is_sum),
    ({"format": PERSON}, is_person),
    ({"guided_choice": ["only"]}, "only".__eq__),
    ({"guided_choice": ["\x7f\0"]}, "\x7f\0".__eq__),
    ({"guided_json": {"const": [], "uniqueItems": False}}, "[]".__eq__),
    ({"guided_json": {"const": {}, "propertyNames": {"type": "string"}}}, "{}".__eq__),
    ({"guided_json": {"const": 10**18}}, str(10**18).__eq__),
    ({"guided_grammar": 'root ::= "caf\\u00e9 \\U0001F331"'}, "café 🌱".__eq__),
    ({"guided_grammar": r'root ::= "\[" [\]]'}, "[]".__eq__),
    ({"guided_json": INT64}, lambda text: -(2**63) <= int(text) < 2**63),
    ({"max_tokens": 5}, bool),
]


async def answers(client, **fields):
    result = await client.chat(**{"max_tokens": 400, "temperature": 2, "seed": 1} | fields)
    assert result.status == 200, result.body
    return [(each["message"]["content"], each["finish_reason"]) for each in result.json["choices"]]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0},
        {"top_k": -1, "top_p": 1, "min_p": 0},
        {"logprobs": True, "repetition_penalty": 1.5},
        {"min_tokens": 5, "logit_bias": {str(token): False for token in range(259)}},
        {"ignore_eos": True},
        {"stop": [" ", ",", '"', "e"]},
    ],
    ids=lambda settings: next(iter(settings), "usual"),
)
async def test_each_answer_in_a_mixed_batch_satisfies_its_own_constraint(client, settings):
    results = await asyncio.gather(
        *(answers(client, n=6, **settings | fields) for fields, _ in CONSTRAINTS)
    )
    for (fields, holds), choices in zip(CONSTRAINTS[:-1], results, strict=False):
        for text, reason in choices:
            assert holds(text) and reason == "stop", (fields, text, reason)


async def test_a_stream_and_a_completion_are_held_to_it_too(client):
    assert is_person((await client.stream(guided_json=PERSON)).text)
    completion = await client.post("/v1/completions", {"prompt": "a", "guided_regex": SUM})
    assert is_sum(completion.json["choices"][0]["text"])


async def test_an_empty_constraint_is_none_but_an_empty_response_schema_is_any_json(engine):
    client = await engine([])
    assert is_sum((await answers(client, regex=SUM, nvext=OFF, **OFF))[0][0])
    assert await answers(client, max_tokens=9, **OFF) == await answers(client, max_tokens=9)
    any_json = {"type": "json_schema", "json_schema": {"name": "any", "schema": {}}}
    for text, _ in await answers(client, n=8, max_tokens=3, response_format=any_json, **OFF):
        assert text[0] in '{["-0123456789tfn'


async def test_a_recursive_grammar_can_end_where_one_rule_runs_into_the_next(client):
    grammar = 'root ::= word "b" | "(" root ")"\nword ::= [ab]+'
    for text, reason in await answers(client, n=8, grammar=grammar, top_p=1, min_p=0):
        assert reason == "stop" and re.fullmatch(r"\(*[ab]+b\)*", text)


async def test_json_object_is_any_object(client):
    closing = {"logit_bias": {"3": 12, "94": 8}}  # A quote and a brace, or it would ramble.
    texts = await answers(client, n=8, response_format={"type": "json_object"}, **closing)
    for text, reason in texts:
        assert reason == "stop" and isinstance(json.loads(text), dict), text
        assert text.startswith("{")
    assert any(json.loads(text) for text, _ in texts)


@pytest.mark.parametrize(
    ("pattern", "layout"),
    [(None, r'\{"a": 1, "b": 2\}'), ("", r'\{"a":1,"b":2\}'), ("\t", r'\{\t?"a"\t?:\t?1\t?,.*')],
)
async def test_the_whitespace_pattern_sets_the_layout(client, pattern, layout):
    schema = {"const": {"a": 1, "b": 2}}
    texts = await answers(client, n=16, guided_json=schema, guided_whitespace_pattern=pattern)
    assert all(re.fullmatch(layout, text) for text, _ in texts)
    assert any("\t" in text for text, _ in texts) == (pattern == "\t")


async def test_only_the_blanks_of_json_count_as_whitespace(client):
    fields = {"guided_json": {"const": [1, 2]}, "guided_whitespace_pattern": r"\s{1,3}"}
    texts = [text for text, _ in await answers(client, n=16, **fields)]
    assert len(set(texts)) > 8
    assert all(json.loads(text) == [1, 2] for text in texts)


async def test_a_stop_string_ends_the_answer_only_where_that_satisfies_the_constraint(client):
    ((text, reason),) = await answers(client, guided_regex="a;b;(c;d;e)?", stop="c", min_tokens=4)
    assert (text, reason) == ("a;b;", "stop")


async def test_an_answer_cut_by_the_limit_says_so(client):
    assert await answers(client, guided_choice=["abcdefgh"], max_tokens=3) == [("abc", "length")]


@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        ({"guided_json": "{"}, "not valid"),
        ({"guided_json": {"type": "strnig"}}, "strnig"),
        ({"guided_json": {"$ref": "#"}}, "no value fits"),
        ({"guided_json": {"$ref": "http://127.0.0.1:1/a"}}, "does not fetch"),
        ({"guided_json": {"properties": {"a": {"$ref": "#"}}, **ALWAYS_A}}, "required property a"),
        ({"guided_json": ALWAYS_A, "guided_whitespace_pattern": "("}, "unclosed group"),
        ({"guided_json": ALWAYS_A, "guided_whitespace_pattern": "[ x]*"}, "only spaces"),
        ({"guided_regex": "(a"}, "unclosed group"),
        ({"guided_regex": "(?<=a)b"}, "look-around"),
        ({"guided_regex": "\ud83e"}, "surrogate"),
        ({"guided_choice": ["\ud83e"]}, "surrogate"),
        ({"guided_grammar": "root ::= missing"}, "'missing' not found"),
        ({"guided_grammar": 'root ::= "a"\nb ::= "c")'}, "')' in line 2"),
        ({"guided_grammar": r'root ::= "\d"'}, "no escape"),
        ({"guided_grammar": 'root ::= "a" root'}, "Too many items"),
        ({"guided_grammar": "start: missing"}, "missing"),
        ({"guided_grammar": "root ::= " + "(" * 5000}, "too deeply"),
        ({"guided_grammar": 'root ::= "a"' + "?" * 5000}, "too deeply"),
        ({"guided_grammar": 'root ::= ("a"'}, "unclosed group"),
        ({"guided_grammar": "root ::= [a"}, "'[' in line 1"),
        ({"response_format": {"type": "yaml"}}, "json_object"),
        ({"response_format": {"type": "json_schema", "json_schema": PERSON}}, "json_schema.schema"),
        ({"regex": "a", "grammar": GBNF}, "only one"),
    ],
)
async def test_a_bad_constraint_is_a_400_before_any_output(client, fields, problem):
    result = await client.stream(**fields)
    assert (result.status, result.error["param"]) == (400, next(iter(fields)))
    assert problem in result.error["message"]


async def test_a_grammar_that_leads_nowhere_part_way_is_an_error_not_an_answer(client):
    endless = {"guided_grammar": 'start: /[ab]/ /[cd]/ never\nnever: never "x"'}
    assert (await client.chat(**endless)).status in (400, 422)
    assert b"[DONE]" not in (await client.stream(**endless)).body
    assert (await client.chat(max_tokens=1)).status == 200


@pytest.mark.filterwarnings("ignore:Sending a large body")
@pytest.mark.parametrize(("links", "status"), [(9000, 200), (60_000, 400)])
async def test_a_long_chain_of_rules_does_not_crash_the_engine(client, links, status):
    rules = "".join(f"r{n}: r{n + 1}\n" for n in range(links))
    result = await client.chat(guided_grammar=f'start: r0\n{rules}r{links}: "a"')
    assert result.status == status
    chain = {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(links)} | {
        str(links): {"const": 1}
    }
    schema = {"type": "object", "properties": {"a": {"$ref": "#/$defs/0"}}, "$defs": chain}
    tool = {"type": "function", "function": {"name": "f", "parameters": schema}}
    for fields in ({"guided_json": schema}, {"tools": [tool], "tool_choice": "required"}):
        assert (await client.chat(**fields, max_tokens=4)).status in (status, 400)


@pytest.mark.model
async def test_the_official_client_parses_a_real_models_answer():
    class Capital(pydantic.BaseModel):
        capital_city: str
        is_in_europe: bool

    with started(*TOKENWEIR, "serve", "--model", SMALL_MODEL) as server:
        async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="none") as sdk:
            reply = await sdk.chat.completions.parse(
                model="m",
                messages=[{"role": "user", "content": "What is the capital of France? Use JSON."}],
                response_format=Capital,
                temperature=0,
            )
    assert reply.choices[0].message.parsed.capital_city == "Paris"
