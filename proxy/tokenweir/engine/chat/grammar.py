"""Write the llguidance grammar of a whole reply: reasoning, calls and the answer."""

import itertools
import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from llguidance import LLMatcher, regex_to_lark

from tokenweir.engine.chat.formats import CallFormat, Pieces, Slot, Span, Tags, marker, pieces
from tokenweir.engine.chat.plan import Plan
from tokenweir.engine.chat.schemas import PYTHON_WORDS, Members, Parameters, Value
from tokenweir.engine.chat.tools import Tool
from tokenweir.engine.grammar.enforceable import Rigour, why_not
from tokenweir.engine.grammar.json_schemas import JsonSchema, Schema, listed_values
from tokenweir.engine.grammar.lark import literal
from tokenweir.engine.grammar.validation import problem_with
from tokenweir.util.errors import Reject

# Blanks are bounded, because a small model that may write any number of them never stops.
_BLANKS = r"[ \t\n]{1,8}"
_JSON_BLANKS = r"[ \t\n]{1,24}"
_RUNS = {Slot.GAP: f"/({_BLANKS})?/", Slot.ID: "/[a-zA-Z0-9]{1,32}/"}
_ANY = "/(?s:.*)/"
_OTHER_KEY = "/[a-zA-Z0-9_.-]{1,64}/"
_KEY_BITS = 64  # The size of a parametric rule's state.


class _NoArgumentsError(Exception):
    """A tool's schema allows none."""


def reply_grammar(
    plan: Plan, answer: dict[str, Any] | None, specials: Mapping[str, int]
) -> str | None:
    if plan.calls is None and answer is None:
        return None
    if answer is not None and not plan.layouts:
        return json.dumps({"grammars": [answer]})
    tools = _held_to(plan, specials)
    grammars = [{"lark_grammar": _Writer(plan, specials).reply(tools, "@answer")}]
    if answer is not None and not plan.must_call:
        grammars.append({**answer, "name": "answer"})
    return json.dumps({"grammars": grammars})


def _held_to(plan: Plan, specials: Mapping[str, int]) -> dict[str, Parameters]:
    """The most that can be enforced on each tool. For a required call, nothing at all is a 400."""

    def compiles(tools: dict[str, Parameters]) -> bool:
        try:
            lark = _Writer(plan, specials).reply(tools, '"answer"')
        except _NoArgumentsError:
            return False
        return not LLMatcher.validate_grammar(LLMatcher.grammar_from_lark(lark))

    for tool in plan.tools.values() if plan.must_call else ():
        if problem := problem_with(tool.json_schema):
            raise _refusal(tool, f"is not valid: {problem}")
    held = {name: tool.parameters for name, tool in plan.tools.items()}
    if not held or compiles(held):
        return held
    any_object = Parameters(JsonSchema(True))
    for name, tool in plan.tools.items():
        for rigour in Rigour:
            if rigour is not Rigour.ALL:
                held[name] = Parameters(tool.json_schema, rigour)
            if compiles({name: held[name]}):
                break
        else:
            if plan.must_call:
                tried = Parameters(tool.json_schema, Rigour.NO_LOGIC)
                raise _refusal(tool, f"cannot be enforced: {why_not(tried.whole)}")
            held[name] = any_object
    # Schemas that fit llguidance's limits one by one may exceed them together.
    if not plan.must_call and not compiles(held):
        return dict.fromkeys(held, any_object)
    return held


def _refusal(tool: Tool, problem: str) -> Reject:
    message = f"{tool.param}, of {tool.name[:80]!r}, {problem}"
    return Reject(message, param=tool.param, code="invalid_constraint")


class _Writer:
    """Each method returns a Lark expression, and defines the rules that it names."""

    def __init__(self, plan: Plan, specials: Mapping[str, int]) -> None:
        self._plan = plan
        self._specials = specials
        longest_first = sorted(specials, key=len, reverse=True)
        self._special = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._names: dict[tuple[str, str], str] = {}
        self._lines: list[str] = []

    def reply(self, tools: Mapping[str, Parameters], answer: str) -> str:
        plan, prose, form = self._plan, self._plan.prose, self._plan.calls
        text = self._define("/(?s:.+)/", "TEXT") + "?"
        bodies = [] if plan.must_call else [answer if plan.is_verbatim else text]
        alone = []
        if form:
            arguments = {name: self._arguments(name, each) for name, each in tools.items()}
            calls = self._calls(form, arguments)
            if form.stands_alone:
                has_aside = prose.aside and not plan.must_call and not plan.is_verbatim
                alone = [f"{self._span(prose.aside)}? {calls}" if has_aside else calls]
            else:
                bodies.append(calls)
        if bodies and (prose.answer_opens or prose.answer_close):
            opens = _either(self._layout(pieces(each)) for each in prose.answer_opens or [""])
            bodies = [f"{opens} {_either(bodies)} ({self._layout(pieces(prose.answer_close))})?"]
        start = _either([*bodies, *alone])
        if prose.thought:
            gap = literal(prose.gap if plan.is_verbatim else "")
            if plan.is_thinking:
                start = f"{self._through(prose.thought.close)} {gap} {start}"
            else:
                start = f"({self._span(prose.thought)} {gap})? {start}"
        return "\n".join([f"start: {start}", *self._lines])

    def _span(self, span: Span | None) -> str:
        assert span
        return f"({self._opening(pieces(span.open))} {self._through(span.close)})"

    def _opening(self, layout: Pieces) -> str:
        """The start of a message. It is lazy, or free text would take it for more of its own."""
        can_be_blank = self._plan.prose.answer_opens or not self._plan.is_verbatim
        if layout[0] is not Slot.GAP and (can_be_blank or self._plan.must_call):
            layout = (Slot.GAP, *layout)
        return self._layout(layout, is_lazy=True)

    def _through(self, layout: str) -> str:
        """Any text, and then this layout."""
        return f"{self._through_marker(marker(layout))} {self._layout(pieces(layout)[1:])}"

    def _through_marker(self, text: str) -> str:
        # The reader cannot tell a special token from its spelling, so both end the text.
        spelt = self._define(f"{_ANY} {literal(text)}", "lazy")
        if not self._special.search(text):
            return spelt
        return f"({spelt} | {self._define('/(?s:.+)/', 'TEXT')}? {self._layout((text,))})"

    def _calls(self, form: CallFormat, arguments: Mapping[str, str]) -> str:
        def call(layout: str, is_first: bool) -> str:
            head = pieces(layout)
            lead, rest = head[: head.index(Slot.NAME)], head[head.index(Slot.NAME) + 1 :]
            suffix = self._layout(rest)
            named = _either(f"{literal(name)} {suffix} {rule}" for name, rule in arguments.items())
            if not is_first:
                start = self._layout(lead)
            elif self._plan.triggers and not self._plan.must_call:
                start = f"{self._through_marker(marker(layout))} {self._layout(lead[1:])}"
            else:
                start = self._opening(lead)
            return f"{start} {self._define(named)}"

        tail = _either(self._layout(pieces(each)) for each in form.tails)
        calls = f"{_either(call(each, True) for each in form.openings)} {tail}"
        if form.between is not None:
            calls += (
                f" ({_either(call(form.between + each, False) for each in form.heads)} {tail})*"
            )
        return self._define(f"{calls} {self._layout(pieces(form.after + ' '))}")

    def _arguments(self, name: str, parameters: Parameters) -> str:
        assert self._plan.calls
        if not (tags := self._plan.calls.tags):
            return self._json(parameters.whole)
        # The reader needs this, and must not take the time to make it on the event loop.
        _ = self._plan.tools[name].parameters.any_variant
        if not parameters.variants:
            raise _NoArgumentsError
        return _either(self._tagged(each, tags) for each in parameters.variants)

    def _json(self, schema: Schema) -> str:
        options = {
            "whitespace_pattern": _JSON_BLANKS,
            "json_allow_general_unicode_escapes": True,
        }
        return self._define("%json " + json.dumps({**schema, "x-guidance": options}))

    def _tagged(self, parameters: Members, tags: Tags) -> str:
        head = pieces(tags.head)
        lead = self._layout(head[: head.index(Slot.KEY)])
        suffix = self._layout(head[head.index(Slot.KEY) + 1 :])

        def argument(key: str | None, name: str) -> str:
            value = self._value(parameters.value(key), tags)
            return self._define(f"{lead} {name} {suffix} {value}")

        # Each once, in any order: a bit of the rule's state says that a parameter was written.
        rule = f"arguments_{len(self._lines)}"
        needed = min(len(set(parameters.required) & set(parameters.keys)), _KEY_BITS)
        steps = [f'"" %if is_ones([0:{needed}])' if needed else '""']
        for bit, key in enumerate(parameters.keys):
            state = f"set_bit({bit}) %if bit_clear({bit})" if bit < _KEY_BITS else "_"
            steps.append(f"{argument(key, literal(key))} {rule}::{state}")
        others = ""
        if parameters.is_open:
            unlisted = "".join(f" & ~{literal(key)}" for key in parameters.listed)
            others = f" {argument(None, self._define(_OTHER_KEY + unlisted, 'KEY'))}*"
        if not parameters.keys:
            return others or '""'
        self._lines.append(f"{rule}::_: " + "\n  | ".join(steps))
        return f"{rule}::0x0{others}"

    def _value(self, value: Value, tags: Tags) -> str:
        strings = [self._string(branch) for branch in value.strings]
        if _ANY in strings:
            return self._through(tags.close)
        ways = []
        padding, close = literal(tags.padding), (tags.padding + tags.close,)
        if strings:
            # A string that begins as one of these does would keep the lexer from reading it.
            strings += [literal(text) for text in PYTHON_WORDS.values() if value.allows(text)]
            unclosed = f"~({_ANY} {literal(tags.close)} {_ANY})"
            text = f"{padding} ({_either(strings)} & {unclosed})"
            # As one lexeme with what follows, as the lexer does not go back to end the value.
            if self._special.search(tags.close):
                ways.append(
                    f"{self._define(f'{text} {padding}', 'TEXT')} {self._layout((tags.close,))}"
                )
            else:
                ways.append(self._define(f"{text} {literal(close[0])}", "lazy"))
        if value.json:
            words = [literal(word) for word, text in PYTHON_WORDS.items() if value.allows(text)]
            written = _either([self._json(value.json), *words])
            ways.append(f"{padding} {written} {self._layout(close)}")
        return _either(ways)

    def _string(self, schema: Schema) -> str:
        """A regular expression for the bare strings that a schema allows."""
        rules = []
        if (values := listed_values(schema)) is not None:
            rules.append(_either(literal(each) for each in values if isinstance(each, str)))
        if schema.get("minLength") or "maxLength" in schema:
            least, most = schema.get("minLength", 0), schema.get("maxLength", "")
            rules.append(_regex(f"(?s:.){{{least},{most}}}"))
        for pattern in schema.get("patterns", ()):
            before = "" if pattern.startswith("^") else _ANY
            after = "" if pattern.endswith("$") else _ANY
            rules.append(f"({before} {_regex(pattern)} {after})")
        return f"({' & '.join(rules)})" if rules else _ANY

    def _layout(self, layout: Pieces, is_lazy: bool = False) -> str:
        """Special tokens by their numbers, and each run of text between them as one lexeme."""
        parts: list[str | Slot] = []
        for piece in layout:
            parts += filter(None, self._special.split(piece)) if isinstance(piece, str) else [piece]
        items = []
        for is_special, group in itertools.groupby(parts, key=self._specials.__contains__):
            run = list(group)
            if is_special:
                items += [f"<[{self._specials[str(text)]}]>" for text in run]
            elif run == [Slot.GAP]:
                items.append(self._define(f"/{_BLANKS}/", "TEXT") + "?")
            else:
                body = " ".join(_RUNS[p] if isinstance(p, Slot) else literal(p) for p in run)
                is_whole = is_lazy and len(run) == len(parts)
                items.append(self._define(body, "lazy" if is_whole else "TEXT"))
        return " ".join(items) or '""'

    def _define(self, body: str, kind: str = "rule") -> str:
        """The name of a rule, a lazy lexeme or, for a kind in capitals, a terminal."""
        if (kind, body) not in self._names:
            name = self._names[kind, body] = f"{kind}_{len(self._names)}"
            self._lines.append(f"{name}{'[lazy]' if kind == 'lazy' else ''}: {body}")
        return self._names[kind, body]


def _either(expressions: Iterable[str]) -> str:
    return f"({' | '.join(dict.fromkeys(expressions))})"


def _regex(pattern: str) -> str:
    """A JSON Schema pattern as Lark writes one. In it, classes such as \\d hold ASCII only."""
    return f"/(?:{regex_to_lark(pattern, 'dw')})/"
