"""Check a finished reply against its schemas, since a grammar cannot enforce all of one."""

from typing import Any, Self

from tokenweir.engine.chat.plan import Plan
from tokenweir.engine.chat.tools import Tool
from tokenweir.engine.grammar.json_schemas import JsonSchema
from tokenweir.engine.grammar.validation import miss
from tokenweir.util.errors import Failure


class ReplyCheck:
    """One choice's content and calls, gathered until it ends."""

    def __init__(self, answer: JsonSchema | None, tools: dict[str, Tool]) -> None:
        self._answer, self._tools = answer, tools
        self._content: list[str] = []
        self._calls: dict[int, tuple[str, list[str]]] = {}

    @classmethod
    def of(cls, answer: JsonSchema | None, plan: Plan | None) -> Self | None:
        """None if nothing is promised.

        A call that the model chose to make of a tool that is not strict goes to the client as it
        is, as OpenAI's do: an agent tells the model what was wrong, which an error would prevent.
        """
        tools = {}
        if plan:
            tools = {name: t for name, t in plan.tools.items() if plan.must_call or t.is_strict}
        return cls(answer, tools) if answer or tools else None

    def note(self, deltas: list[dict[str, Any]]) -> None:
        for delta in deltas:
            if self._answer and "content" in delta:
                self._content.append(delta["content"])
            for piece in delta.get("tool_calls", ()):
                function = piece["function"]
                if "name" in function:
                    self._calls[piece["index"]] = function["name"], []
                self._calls[piece["index"]][1].append(function["arguments"])

    def check(self) -> None:
        """This can take seconds, so it needs a thread."""
        for name, pieces in self._calls.values():
            if tool := self._tools.get(name):
                _check(f"call of {name[:80]!r}", tool.json_schema, pieces)
        if self._answer and not self._calls:
            _check("answer", self._answer, self._content)


def _check(what: str, schema: JsonSchema, pieces: list[str]) -> None:
    if problem := miss(schema, "".join(pieces)):
        raise Failure(f"The model's {what} {problem}", 422, code="constraint_failed")
