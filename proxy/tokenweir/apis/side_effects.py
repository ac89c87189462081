"""Whether a request may run twice. Retries, resends and the cache all go by this."""

import re
from typing import Any

# With these, a server keeps something, or runs tools that the request does not list.
_STATEFUL_FIELDS = ("background", "conversation", "mcp_servers", "container")
_TELLING = frozenset({*_STATEFUL_FIELDS, "tools", "prompt", "input"})
# Tools that the client runs, and those with which a server only looks something up. Any other
# kind may change something, such as `mcp`, `code_interpreter` or one that is new.
_HARMLESS_TOOL = re.compile(
    r"function|custom|namespace|local_shell|apply_patch|computer(_use)?(_preview)?"
    r"|(bash|text_editor|computer|memory)_\d+"
    r"|(web|file|tool|x|google|browser|collections)_search\w*|web_fetch\w*|url_context"
)


def has_side_effects(body: dict[str, Any]) -> bool:
    """Whether a server that runs this inference request may change something by it."""
    if _TELLING.isdisjoint(body):
        return False
    if any(map(body.get, _STATEFUL_FIELDS)) or _any_may_act(body.get("tools")):
        return True
    # In Responses, `prompt` names a stored template, which has tools of its own.
    if isinstance(prompt := body.get("prompt"), dict) and "id" in prompt:
        return True
    items = body.get("input")
    return isinstance(items, list) and any(
        _any_may_act(item["tools"])
        for item in items
        if type(item) is dict and "tools" in item and item.get("type") != "mcp_list_tools"
    )


def _any_may_act(tools: Any) -> bool:
    for tool in tools if isinstance(tools, list) else ():
        kind = tool.get("type") if isinstance(tool, dict) else None
        if kind is None or kind == "function":
            continue
        if kind == "shell":
            place = tool.get("environment")
            if isinstance(place, dict) and place.get("type") != "local":
                return True
        elif not _HARMLESS_TOOL.fullmatch(str(kind)) or _any_may_act(tool.get("tools")):
            return True
    return False
