"""From the fields that constrain an answer, in each server's spelling, to an llguidance grammar."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from llguidance import LLMatcher, regex_to_lark

from tokenweir.engine.grammar import lark
from tokenweir.engine.grammar.enforceable import Rigour, enforceable, why_not
from tokenweir.engine.grammar.json_schemas import JsonSchema
from tokenweir.engine.grammar.matcher import Grammars, Guide, refuse_if_too_intricate
from tokenweir.engine.grammar.validation import problem_with
from tokenweir.util.errors import Reject

Grammar = dict[str, Any]
# As json.dumps lays it out. With no choice of blanks, all but the values can be forced.
_FIXED_LAYOUT = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}
_BLANK = r"(?:[ \t\r\n]|\\[ trns]|\\x(?:20|0[9aAdD]))"
_ONLY_BLANKS = re.compile(rf"(?:{_BLANK}|\[{_BLANK}+\]|\(\?:|[()|*+?]|\{{[\d,]+\}})*+")


class Constraint(NamedTuple):
    #: The field that it came in.
    param: str
    grammar: Grammar
    #: What the finished answer is checked against, if the constraint is a JSON Schema.
    schema: JsonSchema | None = None

    def attempts(self) -> Iterator["Constraint"]:
        """This, and then ever looser grammars for the same schema."""
        yield self
        if self.schema:
            options = self.grammar["json_schema"]["x-guidance"]
            for rigour in list(Rigour)[1:]:
                yield self._replace(grammar=_json_grammar(self.schema, rigour, options))

    @property
    def is_spelt_out(self) -> bool:
        return str(self.grammar.get("lark_grammar")).startswith(lark.SPELT_OUT)


def _schema(schema: Any) -> JsonSchema:
    if isinstance(schema, str):
        schema = json.loads(schema)
    if not isinstance(schema, dict):
        raise ValueError("it must be a JSON Schema object")
    return JsonSchema(schema)


def _json_grammar(schema: JsonSchema, rigour: Rigour, options: dict[str, Any]) -> Grammar:
    return {"json_schema": enforceable(schema, rigour) | {"x-guidance": options}}


def _blanks(pattern: Any) -> str:
    """llguidance writes whatever this matches, JSON or not. Nor are most of Unicode's blanks."""
    if not _ONLY_BLANKS.fullmatch(_text(pattern)):
        raise ValueError("its whitespace pattern may match only spaces, tabs and line breaks")
    blanks = str(pattern).replace(r"\s", r"[ \t\r\n]")
    if problem := LLMatcher.validate_grammar(LLMatcher.grammar_from_regex(blanks)):
        raise ValueError(f"its whitespace pattern is malformed: {problem}")
    return blanks


def _regex(pattern: Any) -> Grammar:
    # \d and \w as most people mean them: Unicode has hundreds of other digits.
    return {"lark_grammar": f"start: /{regex_to_lark(_text(pattern), 'dw')}/"}


def _choice(choices: Any) -> Grammar:
    if not isinstance(choices, list):
        raise ValueError("it must be a list of strings")
    literals = " | ".join(lark.literal(_text(each)) for each in choices)
    return {"lark_grammar": f"start: CHOICE\nCHOICE: {literals}"}


def _grammar(source: Any) -> Grammar:
    return {"lark_grammar": lark.from_gbnf(source) if lark.is_gbnf(_text(source)) else source}


def _response_format(given: Any) -> JsonSchema:
    kind = given.get("type") if isinstance(given, dict) else None
    if kind not in ("json_object", "json_schema"):
        raise ValueError("its type must be text, json_object or json_schema")
    wrapped = given.get("json_schema")
    # llama.cpp also reads a schema that stands beside `type`.
    schema = wrapped.get("schema") if isinstance(wrapped, dict) else given.get("schema")
    if schema is None and isinstance(wrapped, dict) and {"type", "properties"} & wrapped.keys():
        raise ValueError("the schema belongs in json_schema.schema")
    return _schema({"type": "object"} if schema is None else schema)


def _ollama_format(given: Any) -> JsonSchema:
    return _schema({"type": "object"} if given == "json" else given)


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError(f"expected a string, got {type(value).__name__}")
    return value


_READERS: dict[str, Callable[[Any], Grammar | JsonSchema]] = {
    "response_format": _response_format,
    **dict.fromkeys(("guided_json", "json_schema", "structured_outputs.json"), _schema),
    **dict.fromkeys(("guided_regex", "regex", "structured_outputs.regex"), _regex),
    "regex_pattern": _regex,
    "grammar_string": _grammar,
    "format": _ollama_format,
    **dict.fromkeys(("guided_choice", "structured_outputs.choice"), _choice),
    **dict.fromkeys(("guided_grammar", "grammar", "ebnf", "structured_outputs.grammar"), _grammar),
    "structured_outputs.json_object": lambda _: _schema({"type": "object"}),
}
_WHITESPACE = ("guided_whitespace_pattern", "structured_outputs.whitespace_pattern")
CONSTRAINT_FIELDS = (*_READERS, *_WHITESPACE)


def constraint_in(body: dict[str, Any]) -> Constraint | None:
    fields = body | _structured_outputs(body.get("structured_outputs"))
    given = [name for name in _READERS if not _says_nothing(name, fields.get(name))]
    if not given:
        return None
    param = given[0]
    for other in given[1:]:
        # Front ends send one constraint under each server's name for it.
        if (_READERS[other], fields[other]) != (_READERS[param], fields[param]):
            message = f"{param} and {other} both constrain the output; send only one of them"
            raise Reject(message, param=param, code="conflicting_parameters")
    try:
        read = _READERS[param](fields[param])
        constraint = (
            _of_schema(param, read, fields)
            if isinstance(read, JsonSchema)
            else Constraint(param, read)
        )
        texts = [constraint.grammar, constraint.schema and constraint.schema.whole]
        json.dumps(texts, ensure_ascii=False).encode()  # Refuses half a surrogate pair.
    except (ValueError, RecursionError) as error:
        message = f"{param} is not valid: {str(error)[:500]}"
        raise Reject(message, param=param, code="invalid_constraint") from None
    return constraint


def _of_schema(param: str, schema: JsonSchema, fields: dict[str, Any]) -> Constraint:
    refuse_if_too_intricate(schema.whole, param)
    if problem := problem_with(schema):
        raise ValueError(problem)
    options: dict[str, Any] = _FIXED_LAYOUT
    for name in _WHITESPACE:
        if fields.get(name) is not None:
            options = {"whitespace_pattern": _blanks(fields[name])}
    return Constraint(param, _json_grammar(schema, Rigour.ALL, options), schema)


def compiled(constraint: Constraint, grammars: Grammars) -> tuple[Constraint, Guide]:
    """The constraint with the closest grammar that llguidance can follow, and a guide for that."""
    for attempt in constraint.attempts():
        try:
            refuse_if_too_intricate(attempt.grammar, attempt.param)
            source = json.dumps({"grammars": [attempt.grammar]})
            return attempt, grammars.compile(source, attempt.param, attempt.is_spelt_out)
        except Reject:
            if constraint.schema is None:
                raise
    assert constraint.schema
    problem = why_not(enforceable(constraint.schema, Rigour.NO_LOGIC))
    message = f"{constraint.param} cannot be enforced: {problem}"
    raise Reject(message, param=constraint.param, code="invalid_constraint")


def _says_nothing(name: str, value: Any) -> bool:
    """Front ends send an empty constraint for "off"."""
    if name == "response_format" and isinstance(value, dict) and value:
        return value.get("type") == "text"
    if isinstance(value, str) and _READERS[name] is not _regex:
        return value.strip() in ("", "{}")
    return value is None or value is False or value in ("", [], {})


def _structured_outputs(given: Any) -> dict[str, Any]:
    """vLLM's object of constraints, as flat fields."""
    if given is None:
        return {}
    if not isinstance(given, dict):
        raise Reject("structured_outputs must be an object", param="structured_outputs")
    fields = {f"structured_outputs.{name}": value for name, value in given.items()}
    for name, value in fields.items():
        if value and name not in CONSTRAINT_FIELDS:
            message = f"The embedded engine does not support {name[:100]}."
            raise Reject(message, param="structured_outputs", code="unsupported_parameter")
    return fields
