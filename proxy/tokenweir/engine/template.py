"""Render a conversation with the model's own chat template, which is not trusted."""

import contextlib
import datetime
import json
from collections.abc import Callable
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from tokenweir.engine.request import unsupported
from tokenweir.errors import Reject

Message = dict[str, Any]


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks text for training, and changes nothing in it."""

    tags = {"generation"}  # noqa: RUF012 (as the base class declares it)

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class ChatTemplate:
    def __init__(self, source: str | None, bos: str, eos: str) -> None:
        # The settings and helpers that templates get from transformers, and are written for.
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=[jinja2.ext.loopcontrols, _GenerationTag],
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(
            bos_token=bos,
            eos_token=eos,
            raise_exception=_raise_exception,
            strftime_now=lambda form: datetime.datetime.now().strftime(form),
        )
        self._template: jinja2.Template | None = None
        self._problem = "This model has no chat template"
        try:
            self._template = environment.from_string(source) if source else None
        except jinja2.TemplateSyntaxError as error:
            self._problem = f"This model's chat template does not parse ({error})"

    def render(self, messages: list[Message], defuse: Callable[[str], str]) -> str:
        if self._template is None:
            raise Reject(f"{self._problem}; use /v1/completions.", param="messages")
        plain = [_plain(message, f"messages[{at}]") for at, message in enumerate(messages)]
        try:
            return self._template.render(
                messages=_map_text(plain, defuse), add_generation_prompt=True, tools=None
            )
        except Exception as error:
            message = f"The model's chat template refused these messages: {error}"
            raise Reject(message, param="messages") from None


def _plain(message: Message, param: str) -> Message:
    """A message as templates expect it: text content, no nulls, and arguments as objects."""
    plain = {name: value for name, value in message.items() if value is not None}
    if not isinstance(plain.get("role"), str):
        raise Reject(f"{param}.role must be a string", param=f"{param}.role")
    if plain["role"] == "developer":
        plain["role"] = "system"
    content = plain.get("content", "")
    parts = content if isinstance(content, list) else [content]
    plain["content"] = "\n".join(_text_of(part, f"{param}.content") for part in parts)
    if not plain.get("tool_calls"):
        plain.pop("tool_calls", None)
    with contextlib.suppress(TypeError, KeyError, ValueError):
        for call in plain.get("tool_calls", ()):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"] or "{}")
    return plain


def _text_of(part: Any, param: str) -> str:
    if isinstance(part, dict):
        if part.get("type") not in ("text", "refusal"):
            raise unsupported(param, f"content of the type {str(part.get('type'))[:40]!r}")
        part = part.get(part["type"])
    if not isinstance(part, str):
        raise Reject(f"{param} must be text, or an array of text parts", param=param)
    return part


def _map_text(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {change(name): _map_text(member, change) for name, member in value.items()}
    if isinstance(value, list):
        return [_map_text(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes for HTML, which is not what the model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
