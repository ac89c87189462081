"""Turn a chat request into a prompt, a grammar and a way to read the reply."""

import contextlib
import secrets
from dataclasses import dataclass, replace
from typing import Any

from tokenweir.engine.chat.fields import map_text, optional
from tokenweir.engine.chat.formats import CallFormat
from tokenweir.engine.chat.grammar import reply_grammar
from tokenweir.engine.chat.messages import Message, read_messages
from tokenweir.engine.chat.parser import Reader
from tokenweir.engine.chat.plan import Plan
from tokenweir.engine.chat.template import Refused, Template
from tokenweir.engine.chat.template_probe import Traits
from tokenweir.engine.chat.tools import Choice, read_choice
from tokenweir.engine.foreign_fields import unsupported
from tokenweir.engine.images.marks import Marks
from tokenweir.engine.llama.vocabulary import Vocabulary
from tokenweir.util.errors import Reject

_KWARGS = "chat_template_kwargs"
_CONTINUE = "continue_final_message"


@dataclass(frozen=True)
class Turn:
    prompt: str
    grammar: str | None
    spelt: frozenset[int]  # The control tokens that the reader must be shown.
    plan: Plan
    marks: Marks  # The images in the prompt.

    def new_reader(self) -> Reader | None:
        """None if the reply can only be plain content."""
        return Reader(self.plan) if self.plan.layouts else None


class Chat:
    def __init__(
        self,
        template_source: str | None,
        vocabulary: Vocabulary,
        variables: dict[str, Any] | None = None,
        tool_use_source: str | None = None,
    ) -> None:
        """`variables` are for the template, where a request does not set them.

        Some models have a second template, `tool_use_source`, for requests with tools.
        """
        template_source = template_source or tool_use_source
        self._for_tools = Chat(tool_use_source, vocabulary, variables) if tool_use_source else None
        if self._for_tools and self._for_tools.problem:
            self._for_tools = None
        self._vocabulary = vocabulary
        self._variables = variables or {}
        bos, eos = vocabulary.text_of(vocabulary.bos), vocabulary.text_of(vocabulary.eos)
        self._template = Template(template_source, bos, eos)
        self._traits = Traits(self._template)
        calls, prose = self._traits.calls, self._traits.prose
        self.format_name: str = calls.name + (f", reasoning in {prose.name}" if prose.name else "")
        self.problem: str = self._template.problem
        if self.problem:
            self.format_name = "no"
        if self._for_tools:
            self.format_name = self._for_tools.format_name
        syntax = " ".join(calls.layouts + prose.layouts)
        self._specials = {text: t for text, t in vocabulary.specials.items() if text in syntax}

    def prepare(self, body: dict[str, Any], answer: dict[str, Any] | None) -> Turn:
        """`answer` is an llguidance grammar that the reply's content must satisfy."""
        if body.get("chat_template") is not None:
            raise unsupported("chat_template", "a chat template in a request")
        if self._for_tools and body.get("tools") and body.get("tool_choice") != "none":
            return self._for_tools.prepare(body, answer)
        if self.problem:
            message = f"{self.problem}; use /v1/completions."
            raise Reject(message, param="messages", code="unsupported_parameter")
        try:
            return self._prepare(body, answer)
        except RecursionError:
            fields = ("messages", "tools", _KWARGS)
            param = max(fields, key=lambda name: _depth(body.get(name)))
            raise Reject(f"{param} is nested too deeply", param=param) from None

    def _prepare(self, body: dict[str, Any], answer: dict[str, Any] | None) -> Turn:
        traits, thought = self._traits, self._traits.prose.thought
        marks = Marks()
        messages = read_messages(body.get("messages"), thought, traits.calls.has_short_ids, marks)
        choice = read_choice(body)
        continues = bool(optional(body.get(_CONTINUE), bool, _CONTINUE))
        # This is how Mistral and DeepSeek ask for it.
        continues |= messages[-1]["role"] == "assistant" and messages[-1].get("prefix") is True
        if continues and (body.get("add_generation_prompt") or choice.must_call):
            message = f"{_CONTINUE} cannot go with add_generation_prompt or a required call"
            raise Reject(message, param=_CONTINUE)
        prompt = self._prompt(body, messages, choice, continues)
        prose, is_thinking = traits.prose, False
        if continues:
            prose = replace(prose, thought=None, aside=None, answer_opens=())
        elif thought:
            is_thinking = prompt.rstrip().endswith(thought.open)
            if is_thinking and body.get("reasoning_effort") == "none":
                # This template has no switch for it.
                prompt, is_thinking = prompt + thought.close + prose.gap, False
            if prompt.rstrip().endswith(thought.close):
                prose = replace(prose, thought=None)
        is_verbatim = answer is not None and not choice.must_call
        calls = self._calls(choice, is_verbatim, continues)
        tools = {tool.name: tool for tool in choice.allowed if calls}
        plan = Plan(prose, calls, tools, choice.must_call, is_thinking, is_verbatim)
        syntax = " ".join(plan.layouts)
        return Turn(
            prompt,
            reply_grammar(plan, answer, self._specials),
            frozenset(token for text, token in self._specials.items() if text in syntax),
            plan,
            marks,
        )

    def _calls(self, choice: Choice, is_verbatim: bool, continues: bool) -> CallFormat | None:
        form = self._traits.calls
        if not choice.allowed or (continues and form.stands_alone):
            return None
        if is_verbatim and not form.before:
            # A call that is bare JSON could not be told from an answer that is.
            form = replace(form, heads=tuple(head for head in form.heads if head[0] != "{"))
        return form if choice.is_parallel else replace(form, between=None)

    def _prompt(
        self, body: dict[str, Any], messages: list[Message], choice: Choice, continues: bool
    ) -> str:
        flag = optional(body.get("add_generation_prompt"), bool, "add_generation_prompt")
        opens_reply = flag is not False and not continues
        # Whatever the template writes after this is what ends the message.
        end = secrets.token_hex(16) if continues else ""
        messages[-1]["content"] += end
        messages = self._defused(messages)
        tools = self._defused([tool.listing for tool in choice.listed])
        effort, kwargs = self._defused([_effort(body), self._kwargs(body)])
        variables = self._variables | effort | kwargs
        try:
            prompt = self._traits.render(messages, tools, opens_reply, variables)
        except Refused as error:
            # The field at fault is the one without which the template is content.
            param = "messages"
            for name, fewer_tools, fewer_variables in (
                ("tools", [], {}),
                ("reasoning_effort", tools, {}),
                (_KWARGS, tools, effort),
            ):
                with contextlib.suppress(Refused):
                    self._traits.render(messages, fewer_tools, opens_reply, fewer_variables)
                    param = name
            raise Reject(
                f"The model's chat template refused {param}: {error}", param=param
            ) from None
        if end not in prompt:
            raise Reject("The model's chat template drops the final message", param=_CONTINUE)
        return prompt.partition(end)[0] if continues else prompt

    def _kwargs(self, body: dict[str, Any]) -> dict[str, Any]:
        kwargs = optional(body.get(_KWARGS), dict, _KWARGS) or {}
        for name in sorted(kwargs.keys() & self._template.reserved):
            raise Reject(f"{_KWARGS} cannot set {name}", param=f"{_KWARGS}.{name}")
        return kwargs

    def _defused(self, value: Any) -> Any:
        def defuse(text: str) -> str:
            # Some templates put a schema's keywords between brackets of their own.
            if text.startswith("|") or text.endswith("|"):
                return self._vocabulary.defuse(f"<{text}>")[1:-1]
            return self._vocabulary.defuse(text)

        return map_text(value, defuse)


def _effort(body: dict[str, Any]) -> dict[str, Any]:
    """`reasoning_effort`, also as the switch that most templates have in its place."""
    effort = optional(body.get("reasoning_effort"), str, "reasoning_effort")
    if effort is None:
        return {}
    return {"reasoning_effort": effort, "enable_thinking": effort != "none"}


def _depth(value: Any) -> int:
    depth, level = 0, [value]
    while level := [each for each in level if isinstance(each, dict | list)]:
        level = [x for each in level for x in (each.values() if isinstance(each, dict) else each)]
        depth += 1
    return depth
