"""JSON Schemas of Responses and Messages requests.

Both APIs keep gaining kinds of item, block and tool, so only the basic kinds are looked into.
"""

from tokenweir_plugins.validate.keywords import (
    ANY_OBJECT,
    FLAG,
    TEXT,
    TEXTS,
    Schema,
    array_of,
    between,
    given,
    object_of,
    of,
    when,
)

# The fields with no rule of their own, which only `strict` needs to know of.
_RESPONSES_FIELDS = (
    *("access_programs", "background_options", "client_metadata", "context_management"),
    *("conversation", "image", "moderation", "prompt", "prompt_cache_key", "prompt_cache_options"),
    *("prompt_cache_retention", "safety_identifier", "service_tier", "storage_routing"),
    *("truncation", "tokenweir_history"),  # The proxy adds the last, and refuses a client's.
)
_MESSAGES_FIELDS = (
    *("cache_control", "container", "context_management", "inference_geo", "mcp_servers"),
    *("output_config", "output_format", "service_tier", "speed"),
)
_PARTS = {"type": ["object", "string"], "properties": {"type": TEXT, "text": TEXT}}


def responses(strict: bool, shared: dict[str, Schema], role: Schema) -> Schema:
    # vLLM also takes chat's messages, and those of gpt-oss's own format.
    item = object_of(type=TEXT, content=of("string", "array", items=_PARTS))
    item["properties"]["role"] = {"if": {"type": "null"}, "else": role}
    item |= when("type", "function_call", name=TEXT)
    item["else"] = when("type", "function_call_output", output=of("string", "array", "object"))
    tool = object_of({"type": TEXT}) if strict else object_of(type=TEXT)
    tool["properties"] |= {"name": TEXT, "parameters": of("object", "boolean")}
    if strict:
        tool |= when("type", "function", name=TEXT)
    # `input` is not required, since a stored prompt or an earlier response can take its place.
    fields = shared | {
        "input": of("string", "array", items=given(item)),
        "instructions": of("string", "array"),
        "max_output_tokens": of("integer", minimum=16 if strict else -1),
        "max_tool_calls": of("integer", minimum=0),
        "top_logprobs": between("integer", 0, 20) if strict else of("integer", minimum=-1),
        "tools": array_of(tool),
        "tool_choice": of("string", "object"),
        "text": object_of(format=object_of(type=TEXT, schema=ANY_OBJECT), verbosity=TEXT),
        "reasoning": ANY_OBJECT,
        "metadata": ANY_OBJECT,
        "include": TEXTS,
        "previous_response_id": TEXT,
        **dict.fromkeys(("background", "parallel_tool_calls", "store"), FLAG),
    }
    return object_of(None, **fields, **{name: {} for name in _RESPONSES_FIELDS if strict})


def messages(strict: bool, shared: dict[str, Schema], role: Schema) -> Schema:
    block = _PARTS | when("type", "text", text=TEXT)
    block["else"] = when("type", "tool_use", name=TEXT)
    content = of("string", "array", items=block)
    message = object_of({"role": role}, content=content) | {"required": ["role", "content"]}
    fields = shared | {
        "temperature": between("number", 0, 1 if strict else 2),
        "system": content,
        "stop_sequences": TEXTS,
        "tools": array_of(object_of(type=TEXT, name=TEXT, input_schema=ANY_OBJECT)),
        "tool_choice": of("object") if strict else of("object", "string"),
        "thinking": object_of(type=TEXT, budget_tokens=of("integer", minimum=-1)),
        "metadata": ANY_OBJECT,
    }
    required = {"messages": array_of(message, minItems=1)}
    if strict:
        required["max_tokens"] = fields.pop("max_tokens")
        fields |= {name: {} for name in _MESSAGES_FIELDS}
    return object_of(required, **fields)
