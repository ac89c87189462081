"""Split a reply into reasoning, content and calls while it is being written.

The parser is a generator that yields whenever it needs more text. It so sees the same characters
however they arrive, and it never looks far ahead, which keeps it linear.
"""

import functools
import json
import re
import secrets
import string
from collections.abc import Callable, Generator, Iterable
from typing import Any

from tokenweir.engine.chat.formats import CallFormat, Pieces, Slot, Span, Tags, marker, pieces
from tokenweir.engine.chat.plan import Plan
from tokenweir.engine.chat.tools import Tool

Delta = dict[str, Any]
_Step = Generator[None, None, None]
_Test = Generator[None, None, bool]
_Filled = dict[Slot, str]
_Search = Callable[[str], object]

SHORT_ID = 9  # Mistral's templates accept no other length.
_CONTENT, _REASONING = "content", "reasoning_content"
_RUNS = {
    Slot.GAP: re.compile(r"[ \t\r\n]{0,64}"),
    Slot.ID: re.compile(r"[\w-]{0,64}"),
    Slot.KEY: re.compile(r'[^<>"\n]{0,256}'),
}
_JSON_SYNTAX = re.compile(r'[{}"]')
_STRING_SYNTAX = re.compile(r'["\\]')


class Reader:
    def __init__(self, plan: Plan) -> None:
        self.finish_reason: str | None = None
        self._plan = plan
        self._text = ""
        self._at = 0
        self._has_ended = self._is_cut = self._ran_out = False
        self._deltas: list[Delta] = []
        self._index = -1
        # Blanks next to a marker are syntax, so they wait until it is known what follows.
        self._blanks: list[str] = []
        self._skips_blanks = False
        # While this is set, text in which the search finds nothing needs no parsing.
        self._shortcut: tuple[_Search, Callable[[str], Delta]] | None = None
        self._parser = self._reply()

    def push(self, text: str) -> list[Delta]:
        if not text:
            return []
        if (shortcut := self._shortcut) and not shortcut[0](text):
            return [shortcut[1](text)]
        return self._resume(text)

    def finish(self, cut: bool) -> list[Delta]:
        self._has_ended, self._is_cut = True, cut
        return self._resume("")

    def _resume(self, text: str) -> list[Delta]:
        self._text, self._at = self._text[self._at :] + text, 0
        self._shortcut = None
        next(self._parser, None)
        deltas, self._deltas = self._deltas, []
        return deltas

    def _reply(self) -> _Step:
        plan, prose = self._plan, self._plan.prose
        has_thought = False
        if prose.thought and plan.is_thinking:
            yield from self._passage(_REASONING, prose.thought)
            has_thought = True
        # A constrained answer follows one thought at most, and may itself look like another.
        while not (has_thought and plan.is_verbatim):
            if prose.thought and (yield from self._skip(" " + prose.thought.open)):
                yield from self._passage(_REASONING, prose.thought)
                has_thought = True
            elif prose.aside and (yield from self._skip(" " + prose.aside.open)):
                yield from self._passage(_CONTENT, prose.aside)
            else:
                break
        if plan.calls and plan.calls.stands_alone:
            yield from self._calls(plan.calls)
        yield from self._skip(*(" " + layout for layout in prose.answer_opens))
        if plan.calls and plan.is_verbatim:
            yield from self._calls(plan.calls)
        yield from self._answer()

    def _passage(self, field: str, span: Span) -> _Step:
        self._skips_blanks = True
        if (yield from self._prose(field, (marker(span.close),))):
            yield from self._close(span.close)
        self._blanks.clear()
        self._skips_blanks = not self._plan.is_verbatim
        if self._plan.is_verbatim:
            yield from self._take([(self._plan.prose.gap,)])

    def _answer(self) -> _Step:
        plan, close = self._plan, self._plan.prose.answer_close
        stops = (*plan.triggers, close) if close else plan.triggers
        while found := (yield from self._prose(_CONTENT, stops)):
            if found == close:
                self._at += len(close)
            elif not (plan.calls and (yield from self._calls(plan.calls))):
                self._at += len(found)
                self._say(_CONTENT, found)
        if self._blanks:
            self._deltas.append({_CONTENT: "".join(self._blanks)})

    def _prose(self, field: str, stops: tuple[str, ...]) -> Generator[None, None, str | None]:
        shortcut = (_finder(stops, r"\s\Z")[1], lambda text: {field: text})
        while True:
            text, found = self._up_to(stops)
            self._say(field, text)
            if found or self._has_ended:
                return found
            if self._at == len(self._text) and not self._blanks and not self._skips_blanks:
                self._shortcut = shortcut
            yield

    def _say(self, field: str, text: str) -> None:
        if self._skips_blanks:
            text = text.lstrip()
        if words := text.rstrip():
            self._deltas.append({field: "".join(self._blanks) + words})
            self._blanks.clear()
            self._skips_blanks = False
        if len(words) < len(text):
            self._blanks.append(text[len(words) :])

    def _calls(self, form: CallFormat) -> _Test:
        """Read the calls that begin here, or consume nothing and return False."""
        if not (yield from self._call(form, " " + form.before)):
            return False
        while form.between is not None and (yield from self._call(form, form.between)):
            pass
        yield from self._close(form.after)
        self._blanks.clear()
        self._skips_blanks = True
        return True

    def _call(self, form: CallFormat, lead: str) -> _Test:
        heads = [pieces(lead + head + ("" if form.tags else " {")) for head in form.heads]
        filled = yield from self._take(heads, self._plan.tools)
        if filled is None:
            return False
        tool = self._plan.tools[filled[Slot.NAME]]
        self._index += 1
        self.finish_reason = "tool_calls"
        call = {"index": self._index, "id": _new_id(form), "type": "function"}
        call["function"] = {"name": tool.name, "arguments": ""}
        self._deltas.append({"tool_calls": [call]})
        if form.tags:
            yield from self._tagged(tool, form.tags, form.tails)
        else:
            yield from self._json()
            yield from self._close(*form.tails)
        return True

    def _json(self) -> _Step:
        """Pass on the object whose opening brace has just been read."""
        self._argue("{")
        depth, syntax, escaped = 1, _JSON_SYNTAX, 0
        while True:
            at = self._at + escaped
            while depth and (found := syntax.search(self._text, at)):
                at = found.end() + (found[0] == "\\")
                if found[0] == '"':
                    syntax = _STRING_SYNTAX if syntax is _JSON_SYNTAX else _JSON_SYNTAX
                depth += (found[0] == "{") - (found[0] == "}")
            end = len(self._text) if depth else at
            self._argue(self._text[self._at : end])
            self._at, escaped = end, at > end
            if not depth or self._has_ended:
                return
            if not escaped:
                self._shortcut = (syntax.search, self._fragment)
            yield

    def _tagged(self, tool: Tool, tags: Tags, tails: tuple[str, ...]) -> _Step:
        separator = ""
        self._argue("{")
        keys = tool.parameters.any_variant.keys
        while filled := (yield from self._take([pieces(tags.head)], keys)):
            self._argue(f"{separator}{_quoted(filled[Slot.KEY])}: ")
            separator = ", "
            if not (yield from self._value(tool, filled[Slot.KEY], tags)):
                return
        # The object stays open unless it is known to be whole, so that no client runs half a call.
        if self._ran_out and self._text[self._at :].strip() not in ("", "<"):
            self._at = len(self._text)
        elif (yield from self._close(*tails)) or not self._is_cut:
            self._argue("}")

    def _value(self, tool: Tool, key: str, tags: Tags) -> _Test:
        value = tool.parameters.any_variant.value(key)
        stops = (tags.padding + tags.close, tags.close)
        shortcut = (_finder(stops, r'["\\\x00-\x1f]')[1], self._fragment)
        yield from self._take([(tags.padding,)])
        is_string = value.json is None
        held = []
        if is_string:
            self._argue('"')
        while True:
            text, found = self._up_to(stops)
            if is_string:
                self._argue(_quoted(text)[1:-1])
            else:
                held.append(text)
            if found:
                self._at += len(found)
                self._argue('"' if is_string else value.to_json("".join(held)))
                return True
            if self._has_ended:
                self._argue(_quoted("".join(held))[:-1] if held else "")
                return False
            if is_string and self._at == len(self._text):
                self._shortcut = shortcut
            yield

    def _argue(self, text: str) -> None:
        if text:
            self._deltas.append(self._fragment(text))

    def _fragment(self, text: str) -> Delta:
        return {"tool_calls": [{"index": self._index, "function": {"arguments": text}}]}

    def _up_to(self, stops: tuple[str, ...]) -> tuple[str, str | None]:
        """Consume the text ahead of a stop, or of what may become one. Also the stop, if whole."""
        found = _finder(stops)[0].search(self._text, self._at)
        stop = found[0] if found and found[0] in stops else None
        end = found.start() if found and (stop or not self._has_ended) else len(self._text)
        text, self._at = self._text[self._at : end], end
        return text, stop

    def _close(self, *layouts: str) -> _Test:
        """Skip closing syntax, or as much of it as was written before the reply ended."""
        if (yield from self._skip(*layouts)):
            return True
        if self._ran_out:
            self._at = len(self._text)
        return False

    def _skip(self, *layouts: str) -> _Test:
        return (yield from self._take(map(pieces, layouts))) is not None

    def _take(
        self, layouts: Iterable[Pieces], names: Iterable[str] = ()
    ) -> Generator[None, None, _Filled | None]:
        """Consume the first layout that matches here, and return what filled its slots."""
        self._ran_out = False
        for layout in layouts:
            filled: _Filled = {}
            ahead = 0
            for position, piece in enumerate(layout):
                if isinstance(piece, str):
                    text = yield from self._longest([piece], ahead)
                elif piece is Slot.NAME:
                    text = yield from self._longest(names, ahead)
                elif piece is Slot.KEY:
                    text = yield from self._key(names, str(layout[position + 1]), ahead)
                else:
                    text = yield from self._run(piece, ahead)
                if text is None:
                    break
                if isinstance(piece, Slot):
                    filled[piece] = text
                ahead += len(text)
            else:
                self._at += ahead
                return filled
        return None

    def _key(
        self, listed: Iterable[str], end: str, ahead: int
    ) -> Generator[None, None, str | None]:
        if text := (yield from self._longest([key + end for key in listed], ahead)):
            return text.removesuffix(end)
        return (yield from self._run(Slot.KEY, ahead))

    def _longest(self, words: Iterable[str], ahead: int) -> Generator[None, None, str | None]:
        for word in sorted(words, key=len, reverse=True):
            while True:
                start = self._at + ahead
                seen = self._text[start : start + len(word)]
                if seen == word:
                    return word
                if not word.startswith(seen):
                    break
                if self._has_ended:
                    self._ran_out = True
                    break
                yield
        return None

    def _run(self, slot: Slot, ahead: int) -> Generator[None, None, str]:
        while True:
            found = _RUNS[slot].match(self._text, self._at + ahead)
            assert found
            if found.end() < len(self._text) or self._has_ended:
                return found[0]
            yield


@functools.cache
def _finder(stops: tuple[str, ...], also: str = "(?!)") -> tuple[re.Pattern[str], _Search]:
    """A pattern for a stop, or its start at the end of the text; and a quick test for either."""
    starts = [re.escape(stop[:size]) + r"\Z" for stop in stops for size in range(1, len(stop))]
    pattern = "|".join([*map(re.escape, stops), *starts]) or "(?!)"
    initials = {re.escape(stop[0]) for stop in stops}
    return re.compile(pattern), re.compile("|".join([*initials, also])).search


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _new_id(form: CallFormat) -> str:
    if form.has_short_ids:
        alphabet = string.ascii_letters + string.digits
        return "".join(secrets.choice(alphabet) for _ in range(SHORT_ID))
    return "call_" + secrets.token_hex(12)
