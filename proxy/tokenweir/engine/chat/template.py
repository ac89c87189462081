"""Run the model's own chat template, which is not trusted."""

import datetime
import json
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from tokenweir.engine.llama.vocabulary import DEFUSED

# How `tojson` with `ensure_ascii`, or printing a list, spells the mark.
_ESCAPED_MARK = ascii(DEFUSED)[1:-1]


class Refused(Exception):
    """The template raised an error, on purpose or not."""


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks text for training, and changes nothing in it."""

    tags = {"generation"}  # noqa: RUF012 (as the base class declares it)

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class Template:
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
        self.source = source or ""
        self.reserved = {*environment.globals, "messages", "tools", "add_generation_prompt"}
        self.problem = "" if source else "This model has no chat template"
        try:
            self._template = environment.from_string(self.source)
        except jinja2.TemplateSyntaxError as error:
            self._template = environment.from_string("")
            self.problem = f"This model's chat template does not parse ({error})"

    def render(
        self,
        messages: list[dict[str, Any]],
        tools: list[dict[str, Any]] | None,
        add_generation_prompt: bool,
        variables: dict[str, Any],
    ) -> str:
        try:
            text = self._template.render(
                variables,
                messages=messages,
                tools=tools,
                add_generation_prompt=add_generation_prompt,
            )
        except Exception as error:
            raise Refused(str(error).replace(DEFUSED, "")) from None
        return text.replace(_ESCAPED_MARK, DEFUSED)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes for HTML, which is not what the model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
