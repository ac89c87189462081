"""Write the llguidance grammar of a whole reply: reasoning, calls and the answer."""

import enum
import itertools
import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from llguidance import LLMatcher

from tokenweir.engine.chat.formats import CallFormat, Pieces, Slot, Span, Tags, marker, pieces
from tokenweir.engine.chat.plan import Plan
from tokenweir.engine.chat.schemas import PYTHON_WORDS, Value, listed_values
from tokenweir.engine.chat.tools import Tool
from tokenweir.engine.grammar.json_schemas import Schema, Unenforceable, exact_keywords, rewrite
from tokenweir.engine.grammar.lark import literal
from tokenweir.util.errors import Reject

# Blanks are bounded, because a small model that may write any number of them never stops.
_BLANKS = r"[ \t\n]{1,8}"
_JSON_BLANKS = r"[ \t\n]{1,24}"
_RUNS = {Slot.GAP: f"/({_BLANKS})?/", Slot.ID: "/[a-zA-Z0-9]{1,32}/"}
_ANY = "/(?s:.*)/"
_OTHER_KEY = "/[a-zA-Z0-9_.-]{1,64}/"
_KEY_BITS = 64  # The size of a parametric rule's state.


class _Rigour(enum.Enum):
    """How much of its schema a call is held to."""

    ALL = enum.auto()
    SUPPORTED = enum.auto()
    NOTHING = enum.auto()


def reply_grammar(
    plan: Plan, answer: dict[str, Any] | None, specials: Mapping[str, int]
) -> str | None:
    if plan.calls is None and answer is None:
        return None
    if answer is not None and not plan.layouts:
        return json.dumps({"grammars": [answer]})
    rigours = _rigours(plan, specials)
    grammars = [{"lark_grammar": _Writer(plan, specials).reply(rigours, "@answer")}]
    if answer is not None and not plan.must_call:
        grammars.append({**answer, "name": "answer"})
    return json.dumps({"grammars": grammars})


def _rigours(plan: Plan, specials: Mapping[str, int]) -> dict[str, _Rigour]:
    """The most that can be enforced on each tool. A call that is required gets all or a 400."""

    def problem(rigours: dict[str, _Rigour]) -> str:
        try:
            return _compile_error(_Writer(plan, specials).reply(rigours, '"answer"'))
        except Unenforceable as error:
            return str(error)

    rigours = dict.fromkeys(plan.tools, _Rigour.ALL)
    if not rigours or not problem(rigours):
        return rigours
    for name, tool in plan.tools.items():
        for rigour in _Rigour:
            rigours[name] = rigour
            if not (reason := problem({name: rigour})):
                break
            if plan.must_call:
                raise Reject(f"{tool.param} cannot be enforced: {reason}", param=tool.param)
    # Schemas that fit llguidance's limits one by one may exceed them together.
    if not plan.must_call and problem(rigours):
        return dict.fromkeys(rigours, _Rigour.NOTHING)
    return rigours


def _compile_error(lark: str) -> str:
    error = LLMatcher.validate_grammar(LLMatcher.grammar_from_lark(lark))
    return re.sub(r"^at \d+\(\d+\): ", "", error).partition("\n")[0][:300]


class _Writer:
    """Each method returns a Lark expression, and defines the rules that it names."""

    def __init__(self, plan: Plan, specials: Mapping[str, int]) -> None:
        self._plan = plan
        self._specials = specials
        longest_first = sorted(specials, key=len, reverse=True)
        self._special = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._names: dict[tuple[str, str], str] = {}
        self._lines: list[str] = []

    def reply(self, rigours: Mapping[str, _Rigour], answer: str) -> str:
        plan, prose, form = self._plan, self._plan.prose, self._plan.calls
        text = self._define("/(?s:.+)/", "TEXT") + "?"
        bodies = [] if plan.must_call else [answer if plan.is_verbatim else text]
        alone = []
        if form:
            tools = [plan.tools[name] for name in rigours]
            arguments = {tool.name: self._arguments(tool, rigours[tool.name]) for tool in tools}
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

    def _arguments(self, tool: Tool, rigour: _Rigour) -> str:
        assert self._plan.calls
        if tags := self._plan.calls.tags:
            return self._tagged(tool, tags, rigour)
        schema = {"type": "object"} if rigour is _Rigour.NOTHING else tool.parameters.whole
        return self._json(schema, rigour)

    def _json(self, schema: Schema, rigour: _Rigour) -> str:
        if rigour is _Rigour.ALL:
            schema = rewrite(schema, exact_keywords)
        options = {
            "whitespace_pattern": _JSON_BLANKS,
            "lenient": rigour is not _Rigour.ALL,
            "json_allow_general_unicode_escapes": True,
        }
        return self._define("%json " + json.dumps({**schema, "x-guidance": options}))

    def _tagged(self, tool: Tool, tags: Tags, rigour: _Rigour) -> str:
        parameters, head = tool.parameters, pieces(tags.head)
        if rigour is _Rigour.ALL and not parameters.is_plain:
            raise Unenforceable("this model's call format cannot hold rules across parameters")
        if rigour is _Rigour.ALL and not set(parameters.required) <= set(
            parameters.keys[:_KEY_BITS]
        ):
            raise Unenforceable("it requires a parameter that it forbids, or more than 64")
        lead = self._layout(head[: head.index(Slot.KEY)])
        suffix = self._layout(head[head.index(Slot.KEY) + 1 :])

        def argument(key: str | None, name: str) -> str:
            value = self._value(parameters.value(key), tags, rigour)
            return self._define(f"{lead} {name} {suffix} {value}")

        # Each once, in any order: a bit of the rule's state says that a parameter was written.
        rule = f"arguments_{len(self._lines)}_{list(self._plan.tools).index(tool.name)}"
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
            return others
        self._lines.append(f"{rule}::_: " + "\n  | ".join(steps))
        return f"{rule}::0x0{others}"

    def _value(self, value: Value, tags: Tags, rigour: _Rigour) -> str:
        if value.problem and rigour is _Rigour.ALL:
            raise Unenforceable(value.problem)
        if rigour is _Rigour.NOTHING:
            return self._through(tags.close)
        strings = [self._string(branch, rigour) for branch in value.strings]
        if _ANY in strings:
            return self._through(tags.close)
        ways = []
        padding, close = literal(tags.padding), (tags.padding + tags.close,)
        if strings:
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
            written = _either([self._json(value.json, rigour), *words])
            ways.append(f"{padding} {written} {self._layout(close)}")
        if not ways:
            raise Unenforceable("it allows no value for a parameter")
        return _either(ways)

    def _string(self, schema: Schema, rigour: _Rigour) -> str:
        """A regular expression for the bare strings that a schema allows."""
        rules = []
        if (values := listed_values(schema)) is not None:
            rules.append(_either(literal(each) for each in values if isinstance(each, str)))
        if rigour is _Rigour.ALL:
            if schema.get("minLength") or "maxLength" in schema:
                least, most = schema.get("minLength", 0), schema.get("maxLength", "")
                rules.append(_regex(f"(?s:.){{{least},{most}}}"))
            if "pattern" in schema:
                pattern = str(schema["pattern"])
                before = "" if pattern.startswith("^") else _ANY
                after = "" if re.search(r"(?<!\\)\$$", pattern) else _ANY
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
    changes = {"/": r"\/", "\n": r"\n", r"\d": "[0-9]", r"\w": "[0-9a-zA-Z_]"}
    body = re.sub(r"\\.|[/\n]|\\\Z", lambda found: changes.get(found[0], found[0]), pattern)
    return f"/(?:{body})/"
