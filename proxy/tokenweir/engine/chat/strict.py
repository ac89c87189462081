"""Check a `strict` tool's finished calls, since a grammar cannot enforce every schema."""

import json
from collections.abc import Mapping
from typing import Any

from tokenweir.engine.chat.tools import Tool
from tokenweir.util.errors import Failure


class StrictCalls:
    def __init__(self, tools: Mapping[str, Tool]) -> None:
        self._tools = tools
        self._calls: dict[int, tuple[Tool, list[str]]] = {}

    def note(self, deltas: list[dict[str, Any]]) -> None:
        for delta in deltas:
            for piece in delta.get("tool_calls", ()):
                function = piece["function"]
                if "name" in function:
                    self._calls[piece["index"]] = self._tools[function["name"]], []
                self._calls[piece["index"]][1].append(function["arguments"])

    def check(self) -> None:
        for tool, pieces in self._calls.values():
            try:
                fits = not tool.is_strict or tool.parameters.allows(json.loads("".join(pieces)))
            except (ValueError, RecursionError):
                fits = False
            if not fits:
                message = f"The model's call of the strict tool {tool.name!r} breaks {tool.param}."
                raise Failure(message, 422, code="constraint_failed")
