"""Where the text is in a request or a reply.

The formats share most of their names, and servers mix them, so one walk serves them all.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

from tokenweir.apis.translate.chat_blocks import pack_state, unpack_state
from tokenweir.util import jsonio

Kind = Literal["text", "reasoning", "arguments", "error", "echo"]
#: The kinds that a reply may quote without the model having said them there.
INCIDENTAL: tuple[Kind, ...] = ("error", "echo")
#: Each object or array on the way to a value, with the key that leads on from it.
Trail = tuple[tuple[Any, Any], ...]

# Members that are text or lead to it, and their kind. None is the kind of what they are in.
_TEXTS: dict[str, Kind | None] = {
    **dict.fromkeys(("content", "text", "refusal", "summary", "transcript", "prompt_string")),
    **dict.fromkeys(("input", "output", "output_text", "stdout", "stderr", "code")),
    **dict.fromkeys(("title", "context", "cited_text")),
    **dict.fromkeys(("reasoning", "reasoning_content", "thinking"), "reasoning"),
    **dict.fromkeys(("arguments", "partial_json", "args"), "arguments"),
    "tool_plan": "reasoning",
}
# Members that only lead to text. As strings, they are something else.
_WRAPPERS: dict[str, Kind | None] = {
    **dict.fromkeys(("choices", "message", "delta", "audio", "source", "action", "operation")),
    **dict.fromkeys(("tool_calls", "function_call", "function", "custom"), "arguments"),
    **dict.fromkeys(("citations", "citation")),
    **dict.fromkeys(("reasoning_details", "thinking_blocks"), "reasoning"),
    # As a conversation that began at Gemini has them.
    **dict.fromkeys(("parts", "functionResponse", "function_response")),
    "functionCall": "arguments",
    # And one that began at Bedrock or Cohere.
    **dict.fromkeys(("reasoningContent", "reasoningText"), "reasoning"),
    **dict.fromkeys(("toolResult", "document")),
    "toolUse": "arguments",
}
_MEMBERS = _TEXTS | _WRAPPERS
# A translation packs text into these, which the client can read and the model is later given.
_PACKED = ("encrypted_content", "signature")
_PARSED_ARGUMENTS = ("arguments", "args", "input", "action", "operation")
# Wrappers of a tool's result, and the member that holds it.
_RESULTS = dict.fromkeys(("functionResponse", "function_response"), "response")
_RESULTS |= {"toolResult": "content", "document": "data"}
PROMPT_ROLES = {
    **dict.fromkeys(("system", "instructions"), "system"),
    **dict.fromkeys(("messages", "input", "prompt", "suffix", "content", "text"), "user"),
    **dict.fromkeys(("input_prefix", "input_suffix", "input_extra"), "user"),
    **dict.fromkeys(("query", "documents", "texts"), "user"),
    "prediction": "assistant",
}
# Where a reply repeats what it was asked: Responses, llama.cpp's native endpoints, and vLLM.
_ECHOES = ("instructions", "prompt", "prompt_text")
_BESIDE_ERRORS = ("response", "output", "choices")
# Members that programs act on, and that quote nothing.
_LABELS = ("type", "code", "object", "role", "id")
# The same text again: as logprobs, token ids, or llama.cpp's debugging copy of the reply.
_TOKEN_FIELDS = frozenset(
    {"logprobs", "prompt_logprobs", "completion_probabilities", "probs", "__verbose"}
    | {"tokens", "token_ids", "prompt_token_ids", "completion_token_ids", "output_ids"}
    | {"meta_info"}
)
_HOLD_TOKEN_FIELDS = frozenset(
    {"choices", "delta", "message", "nvext", "response", "output", "item", "content", "part"}
)


@dataclass(slots=True, repr=False)
class Text:
    """One text in a request or a reply. Assign to `value` to change it there."""

    kind: Kind
    #: Whose it is: `system`, `user`, `assistant`, `tool`, or any other role that a message has.
    role: str
    _trail: Trail

    @property
    def value(self) -> str:
        holder, key = self._trail[-1]
        value = holder[key]
        return value if isinstance(value, str) else jsonio.dumps(value).decode()

    @value.setter
    def value(self, text: str) -> None:
        holder, key = self._trail[-1]
        if isinstance(holder[key], str):
            holder[key] = text
        elif text != self.value:
            holder[key] = jsonio.loads(text.encode(errors="backslashreplace"))

    @property
    def is_json(self) -> bool:
        """Whether `value` is JSON text, as a function's arguments are."""
        holder, key = self._trail[-1]
        return key in ("arguments", "partial_json") or not isinstance(holder[key], str)

    def __repr__(self) -> str:
        return f"Text({self.value!r}, kind={self.kind!r}, role={self.role!r})"


@dataclass(slots=True, repr=False)
class _PackedText(Text):
    """One inside the packed state that `_trail` leads to."""

    _state: dict[str, Any]
    _inner: Text

    @property
    def value(self) -> str:
        return self._inner.value

    @value.setter
    def value(self, text: str) -> None:
        if text != self._inner.value:
            self._inner.value = text
            holder, key = self._trail[-1]
            holder[key] = pack_state(self._state)


def prompt_texts(body: dict[str, Any], roles: dict[str, str]) -> list[Text]:
    """The texts under the members in `roles`, and then the tools' descriptions."""
    found: list[Text] = []
    for name, role in roles.items():
        if name in body:
            _collect(((body, name),), "text", role, found)
    if isinstance(prompt := body.get("prompt"), dict):
        variables = prompt.get("variables")
        for name in variables if isinstance(variables, dict) else ():
            _collect(((variables, name),), "text", "user", found)
    _collect_descriptions([body.get("tools"), body.get("functions")], found)
    return found


def reply_texts(json: Any) -> list[Text]:
    """Every generated text of a whole reply."""
    return [
        text
        for reply in replies_in(json)
        for text in texts_under(reply, ("choices", "output", "output_text", "content"))
    ]


def incidental_texts(json: Any, is_error: bool) -> list[Text]:
    """The error messages in a reply or event, and its copies of the request's text."""
    found: list[Text] = []
    # Servers put an error's words under many names, so in a bare error every string counts.
    if is_error and isinstance(json, dict) and json.keys().isdisjoint(_BESIDE_ERRORS):
        _collect_strings(json, json, "error", found)
        return found
    for reply in replies_in(json):
        holder = reply["response"] if isinstance(reply.get("response"), dict) else reply
        _collect_strings(holder, ("error",), "error", found)
        _collect_strings(holder, _ECHOES, "echo", found)
    return found


def item_texts(json: Any) -> list[Text]:
    """Every text of a stored conversation's item, or of a list of them."""
    found: list[Text] = []
    items = replies_in(json)
    for position in range(len(items)):
        _collect(((items, position),), "text", "user", found)
    return found


def replies_in(json: Any) -> list[dict[str, Any]]:
    """llama.cpp answers several prompts with an array, and OpenAI lists stored replies."""
    if isinstance(json, dict) and json.get("object") == "list":
        json = json.get("data")
    return [each for each in (json if isinstance(json, list) else [json]) if isinstance(each, dict)]


def texts_under(json: dict[str, Any], names: Iterable[str], kind: Kind = "text") -> list[Text]:
    found: list[Text] = []
    for name in names:
        if name in json and (name != "choices" or isinstance(json[name], list)):
            _collect(((json, name),), kind, "assistant", found)
    return found


def texts_at(trail: Trail) -> list[Text]:
    found: list[Text] = []
    _collect(trail, "text", "system", found)
    return found


def of_first_choice(texts: list[Text], kind: Kind) -> list[Text]:
    def is_first(text: Text) -> bool:
        root, member = text._trail[0]
        if member == "choices":
            return not root[member][text._trail[1][1]].get("index")
        return bool(member != "output_text")  # A copy of the rest, for convenience.

    return [text for text in texts if type(text) is Text and text.kind == kind and is_first(text)]


def remove_tokens(json: Any) -> None:
    """Remove whatever spells out the text token by token."""
    if isinstance(json, list):
        for each in json:
            remove_tokens(each)
    elif isinstance(json, dict):
        for name in _TOKEN_FIELDS.intersection(json):
            if name == "logprobs":
                # SDKs expect the member, and in Responses they expect an array.
                json[name] = [] if isinstance(json[name], list) else None
            elif json[name]:
                del json[name]
        for name in _HOLD_TOKEN_FIELDS.intersection(json):
            remove_tokens(json[name])


def _collect(trail: Trail, kind: Kind, role: str, found: list[Text]) -> None:
    holder, key = trail[-1]
    value = holder[key]
    if isinstance(value, str):
        if value and key not in _WRAPPERS:
            found.append(Text(kind, role, trail))
    elif isinstance(value, list):
        for position, item in enumerate(value):
            if isinstance(item, dict if key in _WRAPPERS else dict | list | str):
                _collect((*trail, (value, position)), kind, role, found)
    elif isinstance(value, dict):
        if kind == "arguments" and key in _PARSED_ARGUMENTS:
            found.append(Text(kind, role, trail))
            return
        if isinstance(label := value.get("type"), str):
            kind, role = _told_by_type(label, kind, role)
        if isinstance(value.get("role"), str):
            role = value["role"]
        result = "content" if role.lower() in ("tool", "function") else None
        if key in _RESULTS:
            result, role = _RESULTS[key], "tool"
        elif label == "tool-result":  # The AI SDK's, whose versions name it differently.
            result = "output" if "output" in value else "result"
        for name in value:
            if name == result and is_json_result(value[name]):
                found.append(Text("text", "tool", (*trail, (value, name))))
            elif name in _MEMBERS or name == result or (name == "data" and label == "text"):
                _collect((*trail, (value, name)), _MEMBERS.get(name) or kind, role, found)
            elif name in _PACKED and (state := unpack_state(value[name])):
                inside: list[Text] = []
                _collect((([state], 0),), kind, role, inside)
                at = (*trail, (value, name))
                found += [_PackedText(each.kind, each.role, at, state, each) for each in inside]


def is_json_result(content: Any) -> bool:
    """Whether a tool's result is a JSON value of its own, and not text or a list of parts."""
    if isinstance(content, list):
        return not all(
            isinstance(each, str) or (isinstance(each, dict) and each.keys() & {"type", "text"})
            for each in content
        )
    return not isinstance(content, str | None)


def _told_by_type(label: str, kind: Kind, role: str) -> tuple[Kind, str]:
    if label.startswith(("reasoning", "summary_text", "thinking")):
        return "reasoning", "assistant"
    if label.endswith(("_call", "tool_use", "tool-call", "_approval_request")):
        return "arguments", "assistant"
    if label.endswith(("_call_output", "tool_result", "tool-result")):
        return "text", "tool"
    return kind, role


def _collect_strings(holder: Any, keys: Iterable[Any], kind: Kind, found: list[Text]) -> None:
    for key in keys:
        value = holder.get(key) if isinstance(holder, dict) else holder[key]
        if isinstance(value, dict | list):
            _collect_strings(
                value, value if isinstance(value, dict) else range(len(value)), kind, found
            )
        elif isinstance(value, str) and key not in _LABELS:
            found.append(Text(kind, "system", ((holder, key),)))


def _collect_descriptions(value: Iterable[Any], found: list[Text]) -> None:
    if isinstance(value, dict):
        if value.get("description") and isinstance(value["description"], str):
            found.append(Text("text", "system", ((value, "description"),)))
        value = value.values()
    for each in value:
        if isinstance(each, (dict, list)):
            _collect_descriptions(each, found)
