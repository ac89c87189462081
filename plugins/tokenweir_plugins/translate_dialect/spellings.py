"""Give each server the request's constraint in a spelling that it reads, or refuse."""

import json
import re
from collections.abc import Callable
from typing import Any

from tokenweir_plugins._extension_fields import is_off, object_at
from tokenweir_plugins.translate_dialect import gbnf
from tokenweir_plugins.translate_dialect.constraints import (
    ANY_OBJECT,
    FORMAT_HOLDERS,
    PLAIN_FIELDS,
    Constraint,
    remove,
    the_one_of,
)
from tokenweir_plugins.translate_dialect.request import Request
from tokenweir_plugins.translate_dialect.strict_schema import strict_schema

_CLASSIC = ("chat", "completions")
_WHITESPACE = "guided_whitespace_pattern"
_VLLM_SWITCHES = ("disable_any_whitespace", "disable_additional_properties")
_MAX_GRAMMAR = 1_000_000


def respell(request: Request, constraints: list[Constraint]) -> None:
    body = request.body
    for name in (*PLAIN_FIELDS, _WHITESPACE):
        # To llama.cpp, an empty schema is any JSON. Null is too, and an empty grammar hides one.
        is_any_json = (request.dialect, name, body.get(name)) == ("llamacpp", "json_schema", {})
        if name in body and is_off(name, body[name]) and (constraints or not is_any_json):
            del body[name]
    if not any(each.root == "structured_outputs" for each in constraints):
        # vLLM refuses this object without a constraint in it.
        outputs = object_at(body, "structured_outputs")
        if not any(outputs.values()):
            body.pop("structured_outputs", None)
    if constraints:
        _WRITERS[request.dialect](_Respelling(request, constraints))
    if request.dialect not in ("dynamo", "vllm-legacy", "vllm-any"):
        body.pop(_WHITESPACE, None)
        body.pop("guided_decoding_backend", None)


class _Respelling:
    def __init__(self, request: Request, constraints: list[Constraint]) -> None:
        self.request, self.body, self.endpoint = request, request.body, request.endpoint
        self._all = constraints
        self.field, self.kind, self.value = the_one_of(constraints)
        self.is_json = self.kind in ("json", "object")
        outputs = object_at(self.body, "structured_outputs")
        #: What refines a schema, by its field. Only vLLM and Dynamo have any of these.
        self.options = {
            f"structured_outputs.{name}": outputs[name]
            for name in ("whitespace_pattern", *_VLLM_SWITCHES)
            if outputs.get(name)
        } | ({_WHITESPACE: self.body[_WHITESPACE]} if _WHITESPACE in self.body else {})

    def is_only_in(self, *fields: str) -> bool:
        return len(self._all) == 1 and self.field in fields

    @property
    def is_the_apis_own(self) -> bool:
        """Whether it is in `response_format`, or in what Responses and Messages have for that."""
        holder = FORMAT_HOLDERS.get(self.endpoint)
        return self.is_only_in(f"{holder}.format" if holder else "response_format")

    def take(self, *honoured_options: str) -> None:
        """Remove it from the request, to be written anew."""
        for name in self.options if self.is_json else ():
            if not name.endswith(honoured_options):
                self.request.refuse(name)
        for each in self._all:
            remove(self.body, each)
        self.body.pop("structured_outputs", None)

    def refuse(self, how: str = "") -> None:
        self.request.refuse(self.field, how)

    def write_format(self, schema: Any, endpoint: str | None = None) -> None:
        """Write a schema as the API itself has it."""
        # Without `strict`, OpenAI and SGLang may take the schema for a hint.
        named = {"name": "response", "schema": schema, "strict": True}
        holder = FORMAT_HOLDERS.get(endpoint or self.endpoint)
        if holder is None:
            self.body["response_format"] = {"type": "json_schema", "json_schema": named}
        else:
            members = named if holder == "text" else {"schema": schema}
            given = {"format": {"type": "json_schema", **members}}
            self.body[holder] = object_at(self.body, holder) | given


def _vllm(it: _Respelling) -> None:
    is_native = it.field.startswith("structured_outputs.") and it.is_only_in(it.field)
    if it.endpoint == "messages":
        _schema_alone(it)
    elif is_native:
        # An empty member beside the constraint would count as a second one.
        outputs = it.body["structured_outputs"].items()
        it.body["structured_outputs"] = {k: v for k, v in outputs if v not in ("", [], {})}
    elif it.kind == "other" and not it.is_the_apis_own:
        it.refuse()
    elif not it.is_the_apis_own:
        it.take("whitespace_pattern", *_VLLM_SWITCHES)
        # On Responses, vLLM refuses any format beside a constraint, even that of plain text.
        object_at(it.body, "text").pop("format", None)
        options = {re.sub(r"^guided_|.*\.", "", name): each for name, each in it.options.items()}
        it.body["structured_outputs"] = {"json" if it.is_json else it.kind: it.value, **options}


def _guided(it: _Respelling) -> None:
    """Dynamo, and vLLM before 0.12."""
    name = f"guided_{'json' if it.is_json else it.kind}"
    if it.is_the_apis_own or (it.is_only_in(name) and it.endpoint in _CLASSIC):
        return
    if it.endpoint == "responses" and it.request.dialect != "dynamo":
        _schema_alone(it)
        return
    if it.endpoint not in _CLASSIC or it.kind == "other":
        it.refuse()
    it.take("whitespace_pattern")
    it.body[name] = it.value
    if whitespace := it.options.get("structured_outputs.whitespace_pattern"):
        it.body[_WHITESPACE] = whitespace


def _vllm_of_any_age(it: _Respelling) -> None:
    """Old and new releases each ignore the other's spelling, so both are sent."""
    if it.endpoint not in _CLASSIC:
        _guided(it)
        return
    _vllm(it)
    if not it.is_the_apis_own and it.kind != "other":
        it.body[f"guided_{'json' if it.is_json else it.kind}"] = it.value


def _sglang(it: _Respelling) -> None:
    if it.is_the_apis_own or it.endpoint not in _CLASSIC:
        _schema_alone(it)
        return
    it.take()
    if it.is_json and it.endpoint == "chat":
        it.write_format(it.value)
    elif it.is_json:
        it.body["json_schema"] = json.dumps(it.value)
    elif it.kind == "regex":
        it.body["regex"] = it.value
    elif it.kind == "choice":
        escaped = [re.sub(r"[\\.^$*+?()[\]{}|]", r"\\\g<0>", choice) for choice in it.value]
        it.body["regex"] = f"({'|'.join(escaped)})"
    elif it.kind == "grammar":
        it.body["ebnf"] = it.value
    else:
        it.refuse()


def _llamacpp(it: _Respelling) -> None:
    if it.endpoint == "messages" or it.kind == "other":
        it.refuse()
    if it.kind == "regex":
        it.refuse("; use guided_grammar or guided_choice")
    if it.endpoint == "chat" and it.kind == "json" and it.is_the_apis_own:
        return
    is_in_place = it.is_only_in("json_schema") or it.endpoint not in ("chat", "responses")
    it.take()
    # Some builds ignore a format on Responses, and others let it replace `response_format`.
    object_at(it.body, "text").pop("format", None)
    if it.kind == "choice":
        it.body["grammar"] = gbnf.choice_grammar(it.value)
    elif it.kind == "grammar":
        it.body["grammar"] = _readable_grammar(it)
    elif is_in_place:
        it.body["json_schema"] = it.value
    else:
        # Some builds take an empty schema, and `json_object`, for no constraint.
        it.write_format(it.value or ANY_OBJECT, "chat")


def _readable_grammar(it: _Respelling) -> str:
    grammar: str = it.value
    # A build with llguidance reads Lark after this mark, and one without gives no answer.
    if it.field == "grammar" and grammar.startswith("%llguidance"):
        return grammar
    if len(grammar) > _MAX_GRAMMAR:
        it.refuse(f" of over {_MAX_GRAMMAR} characters")
    try:
        return gbnf.checked(grammar)
    except ValueError as error:
        it.request.refuse(it.field, f", which is not GBNF as llama.cpp has it: {error}")


def _ollama(it: _Respelling) -> None:
    if it.endpoint not in ("chat", "responses") or not it.is_json:
        it.refuse()
    is_json_mode = object_at(it.body, "response_format").get("type") == "json_object"
    if not (it.is_the_apis_own and (it.kind == "json" or is_json_mode)):
        it.take()
        it.write_format(it.value or ANY_OBJECT)


def _openai(it: _Respelling) -> None:
    if it.is_the_apis_own:
        return
    if it.endpoint not in ("chat", "responses") or not it.is_json:
        it.refuse()
    it.take()
    if it.value not in ({}, ANY_OBJECT):
        try:
            it.write_format(strict_schema(it.value))
        except (ValueError, RecursionError) as error:
            it.refuse(f": {error}. To give the schema as a hint, use a format that is not strict")
    elif it.endpoint == "chat":
        it.body["response_format"] = {"type": "json_object"}
    else:
        it.body["text"] = object_at(it.body, "text") | {"format": {"type": "json_object"}}


def _schema_alone(it: _Respelling) -> None:
    """For an endpoint on which the server has only the API's own format."""
    if it.is_the_apis_own:
        return
    if not it.is_json:
        it.refuse()
    it.take()
    it.write_format(it.value)


_WRITERS: dict[str, Callable[[_Respelling], None]] = {
    "dynamo": _guided,
    "vllm-legacy": _guided,
    "vllm": _vllm,
    "vllm-any": _vllm_of_any_age,
    "sglang": _sglang,
    "llamacpp": _llamacpp,
    "openai": _openai,
    "ollama": _ollama,
}
KNOWN_DIALECTS = frozenset(_WRITERS)
