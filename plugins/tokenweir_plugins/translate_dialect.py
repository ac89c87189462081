import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

from tokenweir import Exchange, Reject, hookimpl
from tokenweir_plugins import gbnf
from tokenweir_plugins.extensions import (
    EXTENSION_FIELDS,
    GENERATING,
    GUIDES,
    guides_in,
    refuse_rival_constraints,
)

_LIMITS = ("max_tokens", "max_completion_tokens")
_LENGTHS = ("min_tokens", "ignore_eos")
# The constraints that a server reads on /v1/responses and /v1/messages. It ignores the others.
_ON_NEWER_ENDPOINTS: dict[tuple[str | None, str], tuple[str, ...]] = {
    ("vllm", "responses"): _LENGTHS,
    ("vllm", "messages"): ("min_tokens",),
    ("llamacpp", "responses"): ("ignore_eos",),
}
_GUIDE_OPTIONS = ("guided_whitespace_pattern", "guided_decoding_backend")
_MAX_GRAMMAR = 100_000


@dataclass
class TranslateDialect:
    """Rewrite the extension fields in the backend's spelling, or refuse what it would ignore."""

    @hookimpl(trylast=True)
    async def on_forward(self, exchange: Exchange) -> None:
        body = exchange.body
        if exchange.endpoint not in GENERATING or exchange.backend is None:
            return
        varies = body.get("max_tokens") == -1 or "max_completion_tokens" in body
        if not varies and EXTENSION_FIELDS.isdisjoint(body):
            return
        request = _Request(body, exchange.endpoint, exchange.backend.name)
        constraints = request.constraints()
        matters = bool(constraints or body.get("repetition_penalty"))
        request.dialect = dialect = await exchange.backend.identify(insist=matters)
        if dialect is None and constraints:
            message = (
                f"Backend {request.backend} did not say what server it is, so {constraints[0]} "
                "might be ignored. Try again, or set the backend's `dialect`."
            )
            raise Reject(message, 503, constraints[0], "dialect_unknown")
        if dialect in _TRANSLATORS:
            request.drop_what_says_nothing()
            _TRANSLATORS[dialect](request)


@dataclass
class _Request:
    body: dict[str, Any]
    endpoint: str
    backend: str
    dialect: str | None = None

    def constraints(self) -> list[str]:
        lengths = [name for name in _LENGTHS if self.body.get(name)]
        return guides_in(self.body) + lengths

    def drop_what_says_nothing(self) -> None:
        """Strict servers refuse nulls and -1, which mean the same as leaving the field out."""
        body = self.body
        unused = [name for name in EXTENSION_FIELDS if body.get(name, 0) in (None, [])]
        for name in unused:
            del body[name]
        for name in _LIMITS if self.dialect != "llamacpp" else ():
            if body.get(name) != -1:
                continue
            if self.endpoint == "chat" or self.dialect in ("dynamo", "ollama"):
                del body[name]
            # On completions, a limit left out is 16 tokens. vLLM has null for none at all.
            elif str(self.dialect).startswith("vllm"):
                body[name] = None

    def refuse(self, name: str, how: str = "") -> NoReturn:
        message = f"Backend {self.backend} ({self.dialect}) cannot honour {name}{how}"
        raise Reject(message, param=name, code="unsupported_parameter")

    def lacks(self, *names: str) -> None:
        """The server would ignore these: refuse those that are in force, and drop the others."""
        for name in names:
            if name in self.constraints():
                self.refuse(name, f" on the {self.endpoint} endpoint")
            self.body.pop(name, None)

    def take_guide(self, *native_fields: str) -> tuple[str | None, Any]:
        """Take out the one guided_* constraint, with a JSON schema as an object."""
        if self.endpoint in ("responses", "messages"):
            honoured = _ON_NEWER_ENDPOINTS.get((self.dialect, self.endpoint), ())
            self.lacks(*GUIDES, *(name for name in _LENGTHS if name not in honoured))
        refuse_rival_constraints(self.body, *native_fields)
        name = next(iter(guides_in(self.body)), None)
        value = self.body.pop(name) if name else None
        whitespace, _ = (self.body.pop(option, None) for option in _GUIDE_OPTIONS)
        if name == "guided_json" and whitespace is not None:
            self.refuse("guided_whitespace_pattern")
        if name == "guided_json" and isinstance(value, str):
            try:
                value = json.loads(value)
            except ValueError as error:
                raise Reject(f"guided_json is not valid JSON: {error}", param=name) from None
        if name == "guided_json" and not isinstance(value, dict):
            raise Reject("guided_json must be a JSON Schema object", param=name)
        is_texts = isinstance(value, list) and all(isinstance(each, str) for each in value)
        if name == "guided_choice" and not is_texts:
            raise Reject("guided_choice must be a list of strings", param=name)
        return name, value

    def set_response_format(self, schema: Any) -> None:
        # Without `strict`, OpenAI and SGLang may take the schema for a hint.
        wrapped = {"name": "response", "schema": schema, "strict": True}
        self.body["response_format"] = {"type": "json_schema", "json_schema": wrapped}


def _as_sent(request: _Request) -> None:
    """These servers read the fields as they are, on the endpoints that have them."""
    if request.endpoint in ("responses", "messages"):
        request.take_guide()


def _vllm(request: _Request) -> None:
    whitespace = request.body.pop("guided_whitespace_pattern", None)
    name, value = request.take_guide("structured_outputs")
    if name is None:
        return
    request.body["structured_outputs"] = outputs = {name.removeprefix("guided_"): value}
    if whitespace is not None:
        outputs["whitespace_pattern"] = whitespace


def _vllm_of_any_age(request: _Request) -> None:
    """Old and new releases each ignore the other's spelling, so both are sent."""
    guided = {name: value for name, value in request.body.items() if name.startswith("guided_")}
    _vllm(request)
    request.body.update(guided)


def _sglang(request: _Request) -> None:
    body = request.body
    if body.get("top_k") == 0:
        body["top_k"] = -1
    match request.take_guide("regex", "ebnf", "json_schema"):
        case "guided_json", schema if request.endpoint == "chat":
            request.set_response_format(schema)
        case "guided_json", schema:
            body["json_schema"] = json.dumps(schema)
        case "guided_regex", pattern:
            body["regex"] = pattern
        case "guided_choice", choices:
            escaped = [re.sub(r"[\\.^$*+?()[\]{}|]", r"\\\g<0>", choice) for choice in choices]
            body["regex"] = f"({'|'.join(escaped)})"
        case "guided_grammar", grammar:
            body["ebnf"] = grammar


def _llamacpp(request: _Request) -> None:
    body = request.body
    if "repetition_penalty" in body:
        body["repeat_penalty"] = body.pop("repetition_penalty")
    # With the end token banned and no stop strings, the reply runs to its limit anyway.
    if body.get("ignore_eos") is True and not body.get("stop"):
        body.pop("min_tokens", None)
    if body.get("min_tokens"):
        request.refuse("min_tokens", ", except with ignore_eos and no stop strings")
    body.pop("min_tokens", None)
    match request.take_guide("grammar", "json_schema"):
        case "guided_json", schema if request.endpoint == "chat":
            # Some builds take an empty schema for none, and the others for this one.
            request.set_response_format(schema or {"type": "object"})
        case "guided_json", schema:
            body["json_schema"] = schema
        case "guided_choice", choices:
            body["grammar"] = gbnf.choice_grammar(choices)
        case "guided_grammar", grammar:
            if not isinstance(grammar, str) or len(grammar) > _MAX_GRAMMAR:
                request.refuse(
                    "guided_grammar", f" unless it is text, of at most {_MAX_GRAMMAR} characters"
                )
            try:
                body["grammar"] = gbnf.checked(grammar)
            except ValueError as error:
                request.refuse(
                    "guided_grammar", f", which is not GBNF as llama.cpp has it: {error}"
                )
        case "guided_regex", _:
            request.refuse("guided_regex", "; use guided_grammar or guided_choice")


def _openai(request: _Request) -> None:
    request.lacks("min_tokens", "ignore_eos", "guided_regex", "guided_choice", "guided_grammar")
    if request.endpoint != "chat":
        request.lacks("guided_json")
    name, schema = request.take_guide()
    if name:
        request.set_response_format(schema)


def _ollama(request: _Request) -> None:
    _openai(request)
    if (limit := request.body.pop("max_completion_tokens", None)) is not None:
        request.body["max_tokens"] = limit


_TRANSLATORS: dict[str, Callable[[_Request], None]] = {
    "dynamo": _as_sent,
    "vllm-legacy": _as_sent,
    "vllm": _vllm,
    "vllm-any": _vllm_of_any_age,
    "sglang": _sglang,
    "llamacpp": _llamacpp,
    "openai": _openai,
    "ollama": _ollama,
}
