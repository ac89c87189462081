"""Learn a template's formats and limits by rendering small conversations with it."""

import contextlib
import json
import os
import re
from dataclasses import replace
from typing import Any

from tokenweir.engine.chat import adapt
from tokenweir.engine.chat.formats import (
    CALL_FORMATS,
    GENERIC,
    PROSE_FORMATS,
    CallFormat,
    ProseFormat,
)
from tokenweir.engine.chat.messages import Message
from tokenweir.engine.chat.parser import Reader
from tokenweir.engine.chat.plan import Plan
from tokenweir.engine.chat.template import Refused, Template
from tokenweir.engine.chat.tools import Tool

_ARGUMENTS = {"count": 2, "text": 'a "b"\nc'}
_MEMBERS = {"count": {"type": "integer"}, "text": {"type": "string"}}
_TOOL = Tool("probe", "Probe-tool", {"type": "object", "properties": _MEMBERS})
_RULE, _QUESTION, _ANSWER, _AGAIN, _THOUGHT, _RESULT = (
    f"Probe-{word}" for word in ("rule", "question", "answer", "again", "thought", "result")
)
_SYSTEM = {"role": "system", "content": _RULE}
_USER = {"role": "user", "content": _QUESTION}
_USER_AGAIN = {"role": "user", "content": _AGAIN}
_ASSISTANT = {"role": "assistant", "content": _ANSWER}
_TOOL_RESULT = {"role": "tool", "content": _RESULT, "tool_call_id": "probe0000", "name": "probe"}


class Traits:
    def __init__(self, template: Template) -> None:
        self._template = template
        self._defaults: Message = {}  # What the template demands of an assistant's message.
        # Templates get None when there are no tools, but those made for tools alone need a list.
        self._no_tools: list[dict[str, Any]] | None = None
        self._needs_parts = False
        if not self._probe([_USER]):
            self._no_tools = []
        # Some vision models' templates take content only as a list of parts, and drop plain text.
        if _QUESTION not in self._probe([_USER]):
            self._needs_parts, self._no_tools = True, None
            if _QUESTION not in self._probe([_USER]):
                self._needs_parts, self._no_tools = False, []
        if not self._probe([_USER, _ASSISTANT, _USER_AGAIN]):
            self._defaults = {"reasoning_content": ""}
        self._has_system = _RULE in self._probe([_SYSTEM, _USER])
        twice = self._probe([_SYSTEM, _USER, _ASSISTANT, _SYSTEM, _USER_AGAIN])
        self._has_later_system = twice.count(_RULE) >= 2
        self._must_alternate = _AGAIN not in self._probe([_USER, _USER_AGAIN])
        self._reasoning_shape, thoughtful = adapt.REASONING_SHAPES[0], ""
        for shape in adapt.REASONING_SHAPES:
            message = shape({**_ASSISTANT, "reasoning_content": _THOUGHT})
            text = self._probe([_USER, message], add_generation_prompt=False)
            # A template that expects text prints a list of parts as Python would.
            if _THOUGHT in text and "thinking'" not in text and '"thinking"' not in text:
                self._reasoning_shape, thoughtful = shape, text
                break
        self.prose = self._prose_format(thoughtful)
        self.calls = self._call_format()
        # Some templates take the first message for the user's, or show the rules only with one.
        self._cannot_begin = {"system"} if _RULE not in self._probe([_SYSTEM]) else set()
        opening = self._probe([_calling(1), _TOOL_RESULT, _USER], has_tools=True)
        usual = self._probe([_USER, _calling(1), _TOOL_RESULT], has_tools=True)
        if opening.count(_TOOL.name) < usual.count(_TOOL.name):
            self._cannot_begin.add("assistant")
        self._shows_stray_results = _RESULT in self._probe([_USER, _ASSISTANT, _TOOL_RESULT], True)

    def render(
        self,
        messages: list[Message],
        tools: list[dict[str, Any]],
        add_generation_prompt: bool,
        variables: dict[str, Any],
    ) -> str:
        """The prompt, after fitting the conversation to what the template accepts."""
        rest = (add_generation_prompt, variables)
        if self.calls is GENERIC:
            messages, tools = adapt.with_generic_tools(messages, tools), []
        elif not self._shows_stray_results:
            messages = adapt.in_order(messages)
        first = next((each["role"] for each in messages if each["role"] != "system"), "system")
        if first not in self._cannot_begin:
            with contextlib.suppress(Refused):
                return self._fitted(messages, tools, *rest)
        # Other providers allow orders of messages that a template may not.
        return self._fitted(adapt.in_order(messages), tools, *rest, is_strict=True)

    def _fitted(
        self,
        messages: list[Message],
        tools: list[dict[str, Any]],
        add_generation_prompt: bool,
        variables: dict[str, Any],
        is_strict: bool = False,
    ) -> str:
        if self.calls.between is None:
            messages = list(adapt.one_call_at_a_time(messages))
        if is_strict or not (self._has_system and self._has_later_system):
            messages = adapt.without_system_role(messages, keeps_first=self._has_system)
        if is_strict:
            messages = adapt.taking_turns(messages)
        elif self._must_alternate:
            messages = list(adapt.alternating(messages))
        messages = [self._reasoning_shape(m) if "reasoning_content" in m else m for m in messages]
        return self._run(messages, tools, add_generation_prompt, variables)

    def _run(
        self,
        messages: list[Message],
        tools: list[dict[str, Any]],
        add_generation_prompt: bool,
        variables: dict[str, Any],
    ) -> str:
        messages = [self._defaults | m if m["role"] == "assistant" else m for m in messages]
        if self._needs_parts:
            messages = list(map(adapt.with_text_as_part, messages))
        shown = tools or self._no_tools
        return self._template.render(messages, shown, add_generation_prompt, variables)

    def _probe(
        self, messages: list[Message], has_tools: bool = False, add_generation_prompt: bool = True
    ) -> str:
        tools = [_TOOL.listing] if has_tools else []
        try:
            return self._run(messages, tools, add_generation_prompt, {})
        except Refused:
            return ""

    def _prose_format(self, thoughtful: str) -> ProseFormat:
        evidence = self._template.source + thoughtful
        prose = next((each for each in PROSE_FORMATS if each.sign in evidence), ProseFormat())
        if prose.thought:
            close = re.escape(prose.thought.close)
            if found := re.search(rf"{close}(\s*){_ANSWER}", thoughtful):
                return replace(prose, gap=found[1])
        return prose

    def _call_format(self) -> CallFormat:
        """The format in which the reader recovers the very calls that the template wrote."""
        history = self._probe([_USER, _calling(1), _TOOL_RESULT], has_tools=True)
        if _TOOL.description in history and _RESULT in history:
            for count in (2, 1):
                reply, ending = self._reply_with_calls(count)
                for form in CALL_FORMATS:
                    if self._reads_back(form, reply, ending, count):
                        return form if count == 2 else replace(form, between=None)
        return GENERIC

    def _reply_with_calls(self, count: int) -> tuple[str, str]:
        """What the model would write to make calls, and how the template ends an answer."""
        prompt, answered, called = (
            self._probe([_USER, *reply], True, not reply).partition(_QUESTION)[2]
            for reply in ([], [_ASSISTANT], [_calling(count)])
        )
        shared = os.path.commonprefix([prompt, answered, called])  # noqa: RUF071 (not paths)
        # Two different markers may begin alike.
        reply = called.removeprefix(re.sub("<[^<>]*$", "", shared))
        if self.prose.thought:
            reply = reply.rpartition(self.prose.thought.close)[2]
        return reply, answered.partition(_ANSWER)[2].strip()

    def _reads_back(self, form: CallFormat, reply: str, ending: str, count: int) -> bool:
        reader = Reader(Plan(self.prose, form, {_TOOL.name: _TOOL}))
        arguments: dict[int, str] = {}
        rest = ""
        for delta in reader.push(reply) + reader.finish(cut=True):
            for call in delta.get("tool_calls", ()):
                index = call["index"]
                arguments[index] = arguments.get(index, "") + call["function"]["arguments"]
            rest += delta.get("content", "")
            if rest and not arguments:
                return False
        try:
            is_whole = list(map(json.loads, arguments.values())) == [_ARGUMENTS] * count
        except ValueError:
            return False
        # Some formats end a turn of calls with a token of its own.
        return is_whole and bool(re.fullmatch(rf"{re.escape(ending)}|<\|\w+\|>", rest.strip()))


def _calling(count: int) -> Message:
    function = {"name": _TOOL.name, "arguments": _ARGUMENTS}
    calls = [{"id": f"probe000{n}", "type": "function", "function": function} for n in range(count)]
    return {"role": "assistant", "content": "", "tool_calls": calls}
