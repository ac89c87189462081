"""One schema of an object, sent in each of the ways in which the engine takes schemas."""

import functools
import json

from chat_kit import Exchange, vocabulary
from tokenweir.engine.chat.reply_check import ReplyCheck
from tokenweir.engine.grammar.constraints import compiled, constraint_in
from tokenweir.engine.grammar.matcher import Grammars
from tokenweir.util.errors import Failure

WAYS = ("format", "json tool", "xml tool")
_JSON_CALLS, _XML_CALLS = "Qwen-Qwen2.5-7B-Instruct", "Qwen3-Coder"


@functools.cache
def grammars():
    return Grammars(vocabulary("tokens"))


def holding(member, **more):
    """The schema of an object that has only `a`."""
    only = {"required": ["a"], "additionalProperties": False}
    return {"type": "object", "properties": {"a": member}, **only, **more}


class Held:
    """A reply that is held to a schema. Making one raises the 400, if there is any."""

    def __init__(self, schema, way):
        self._way, self._answer = way, None
        if way == "format":
            constraint, _ = compiled(constraint_in({"guided_json": schema}), grammars())
            self._answer = constraint.schema
            self.exchange = Exchange(_JSON_CALLS, answer=constraint.grammar)
        else:
            choice = {"function": {"name": "f", "parameters": schema}}
            template = _XML_CALLS if way == "xml tool" else _JSON_CALLS
            self.exchange = Exchange(template, tools=[choice], tool_choice=choice)
            grammars().compile(self.exchange.turn.grammar, "tools")

    def reply(self, value):
        """How a model writes this value."""
        text = json.dumps(value, ensure_ascii=False)
        if self._way == "format":
            return text
        if self._way == "json tool":
            return f'<tool_call>\n{{"name": "f", "arguments": {text}}}\n</tool_call>'
        bare = {key: v if isinstance(v, str) else json.dumps(v) for key, v in value.items()}
        arguments = "".join(f"<parameter={key}>\n{v}\n</parameter>\n" for key, v in bare.items())
        return f"<tool_call>\n<function=f>\n{arguments}</function>\n</tool_call>"

    def allows(self, value):
        return self.exchange.allows(self.reply(value))

    def text_in(self, reply):
        message = self.exchange.read_parts([reply])
        return message["calls"][0][1] if "calls" in message else message["content"]

    def miss(self, value):
        """The error that a reply with this value ends in, or None."""
        check, reply = ReplyCheck.of(self._answer, self.exchange.turn.plan), self.reply(value)
        reader = self.exchange.turn.new_reader()
        check.note(reader.push(reply) + reader.finish(False) if reader else [{"content": reply}])
        try:
            check.check()
        except Failure as failure:
            return failure.message
        return None

    def assert_takes(self, value):
        assert self.allows(value), value
        assert self.miss(value) is None
