"""Tools that Anthropic defines and the client runs. Other models need to be told their form."""

from tokenweir.apis.translate.base import Json

_TEXT = {"type": "string"}
_INTEGER = {"type": "integer"}
_PAIR = {"type": "array", "items": _INTEGER, "minItems": 2, "maxItems": 2}
_EDITING = (
    "`view` shows a directory, or a file's lines (all, or `view_range`, counted from 1). "
    "`create` writes `file_text` to `path`. `str_replace` replaces `old_str`, which must occur "
    "exactly once, with `new_str`. `insert` adds text after line `insert_line`."
)
_EDITS = ["view", "create", "str_replace", "insert"]
_EDIT_FIELDS: Json = {
    "path": _TEXT,
    "view_range": _PAIR,
    "file_text": _TEXT,
    "old_str": _TEXT,
    "new_str": _TEXT,
    "insert_line": _INTEGER,
}


def builtin_tool(tool: Json) -> tuple[str, Json] | None:
    """The description and the schema, or None if this is no such tool."""
    family, _, version = tool["type"].rpartition("_")
    if family == "bash":
        description = "Run `command` in a bash shell that keeps its state, or `restart` the shell."
        return description, _object([], command=_TEXT, restart={"type": "boolean"})
    if family == "text_editor":
        return _text_editor(version)
    if family == "memory":
        description = (
            "Keep notes between conversations, in files under /memories. Look there before you "
            f"begin a task. {_EDITING} `delete` removes `path`, and `rename` moves `old_path` to "
            "`new_path`."
        )
        fields = _EDIT_FIELDS | dict.fromkeys(("insert_text", "old_path", "new_path"), _TEXT)
        command = _choice([*_EDITS, "delete", "rename"])
        return description, _object(["command"], command=command, **fields)
    return _computer(tool, version) if family == "computer" else None


def _text_editor(version: str) -> tuple[str, Json]:
    commands = [*_EDITS, "undo_edit"] if version < "20250429" else _EDITS
    inserted = "new_str" if version < "20250728" else "insert_text"
    description = f"View and edit files. {_EDITING} The text to insert goes in `{inserted}`."
    fields = _EDIT_FIELDS | {inserted: _TEXT}
    return description, _object(["command", "path"], command=_choice(commands), **fields)


def _computer(tool: Json, version: str) -> tuple[str, Json]:
    size = f"{tool.get('display_width_px')} by {tool.get('display_height_px')}"
    description = (
        f"Use the mouse and keyboard of a screen of {size} pixels. A coordinate is [x, y]. `text` "
        "is what to type, or for `key` a combination in xdotool's syntax, such as ctrl+s."
    )
    actions = ["screenshot", "cursor_position", "key", "type", "mouse_move", "left_click_drag"]
    actions += ["left_click", "right_click", "middle_click", "double_click"]
    fields: Json = {"coordinate": _PAIR, "text": _TEXT}
    if version >= "20250124":
        actions += [
            "triple_click",
            "left_mouse_down",
            "left_mouse_up",
            "scroll",
            "hold_key",
            "wait",
        ]
        fields |= {
            "start_coordinate": _PAIR,
            "scroll_direction": _choice(["up", "down", "left", "right"]),
            "scroll_amount": _INTEGER,
            "duration": {"type": "number", "description": "In seconds."},
        }
    if tool.get("enable_zoom"):
        actions.append("zoom")
        fields["region"] = {"type": "array", "items": _INTEGER, "description": "[x1, y1, x2, y2]"}
    return description, _object(["action"], action=_choice(actions), **fields)


def _choice(values: list[str]) -> Json:
    return {"type": "string", "enum": values}


def _object(required: list[str], **properties: Json) -> Json:
    return {"type": "object", "properties": properties, "required": required}
