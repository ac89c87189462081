"""JSON Schemas of chat, completions and embeddings requests.

Alternatives are written as type lists and if/then, never anyOf, so that each failure points at
one field and one rule.
"""

from typing import Any

Schema = dict[str, Any]
ROLES = ("system", "developer", "user", "assistant", "tool", "function")
# Roles in some models' templates, and OpenAI's as SGLang and Ollama also let them be written.
_RARE_ROLES = ["ipython", "observation", "control", "document", "latest_reminder", "root", "model"]
_RARE_ROLES += [spell(role) for role in ROLES for spell in (str.title, str.upper)]


def _of(*types: str, **rules: Any) -> Schema:
    """A value of one of these types. Null always stands for a field left out."""
    return {"type": [*types, "null"], **rules}


def _between(kind: str, minimum: float, maximum: float) -> Schema:
    return _of(kind, minimum=minimum, maximum=maximum)


def _given(schema: Schema) -> Schema:
    return {**schema, "type": [kind for kind in schema["type"] if kind != "null"]}


def _object(required: dict[str, Schema] | None = None, **optional: Schema) -> Schema:
    needed = {name: _given(schema) for name, schema in (required or {}).items()}
    return _of("object", required=list(needed), properties=needed | optional)


def _array(item: Schema, **rules: Any) -> Schema:
    return _of("array", items=_given(item), **rules)


def _one_of(*values: str) -> Schema:
    return _of("string", enum=[*values, None])


def _when(name: str, value: str, **required: Schema) -> Schema:
    """If the member `name` is `value`, these members are required too."""
    condition = {"type": "object", "required": [name], "properties": {name: {"const": value}}}
    return {"if": condition, "then": _object(required)}


def _of_function(function: Schema) -> Schema:
    """If `type` is "function", or is left out for that, `function` is required."""
    condition = {"type": "object", "properties": {"type": {"enum": ["function", None]}}}
    return {"if": condition, "then": _object({"function": function})}


_TEXT = _of("string")
_FLAG = _of("boolean")
_ANY_OBJECT = _of("object")
_TEXTS = _array(_TEXT)
_TOKEN = {"type": "integer", "minimum": 0}

_EXTENSIONS = {
    "ignore_eos": _FLAG,
    "min_tokens": _of("integer", minimum=0),
    "top_k": _of("integer", minimum=-1),
    "min_p": _between("number", 0, 1),
    "repetition_penalty": _of("number", exclusiveMinimum=0),
    "guided_json": _of("object", "string"),
    "guided_regex": _TEXT,
    "guided_choice": _TEXTS,
    "guided_grammar": _TEXT,
    "guided_decoding_backend": _TEXT,
    "guided_whitespace_pattern": _TEXT,
}


def request_schemas(strict: bool, roles: list[str]) -> dict[str, Schema]:
    """The schema for each endpoint. `strict` adds the rules that only OpenAI itself enforces."""
    common = {"model": _TEXT, "user": _TEXT, "response_fields": _TEXTS, "requested_fields": _TEXTS}
    shared = common | _generation(strict)
    prompt = _prompt(strict)
    schemas = {
        "chat": _object({"messages": _messages(strict, roles)}, **shared, **_chat(strict)),
        "completions": _object(
            {"prompt": prompt},
            **shared,
            best_of=_between("integer", 0, 20 if strict else 128),
            echo=_FLAG,
            logprobs=_between("integer", 0, 5) if strict else _logprobs_of_completions(),
            suffix=_TEXT,
        ),
        "embeddings": _object(
            {"input": prompt | ({"maxItems": 2048, "minLength": 1} if strict else {})},
            **common,
            nvext=_object(annotations=_TEXTS),
            dimensions=_of("integer", minimum=1),
            encoding_format=_one_of("float", "base64") if strict else _TEXT,
        ),
    }
    # OpenAI requires the prompt, but lets it be null.
    schemas["completions"]["properties"]["prompt"] = prompt
    if strict:
        for schema in schemas.values():
            schema["required"].append("model")
            schema["properties"]["model"] = _given(_TEXT)
            schema["additionalProperties"] = False
    else:
        # What vLLM and llama.cpp take in place of `input` and `prompt`.
        others = {"embeddings": ("messages", "content"), "completions": ("prompt_embeds",)}
        for endpoint, names in others.items():
            schema = schemas[endpoint]
            schema["if"] = {"propertyNames": {"not": {"enum": list(names)}}}
            schema["then"] = {"required": schema.pop("required")}
    return schemas


def _logprobs_of_completions() -> Schema:
    # Clients that share code with chat send `false` here. To vLLM, -1 is the whole vocabulary.
    return _of("integer", "boolean", minimum=-1)


def _generation(strict: bool) -> dict[str, Schema]:
    bias = {"type": "number", "minimum": -100, "maximum": 100}
    stop = _of("string", "array", items={"type": "string"})
    return {
        "temperature": _between("number", 0, 2),
        "top_p": _between("number", 0, 1),
        "frequency_penalty": _between("number", -2, 2),
        "presence_penalty": _between("number", -2, 2),
        "n": _between("integer", 1, 128),
        "max_tokens": _of("integer", minimum=0 if strict else -1),
        "seed": _between("integer", -(2**63), 2**63 - 1) if strict else _of("integer"),
        "stop": stop | {"minItems": 1, "maxItems": 4} if strict else stop,
        "stream": _FLAG,
        "stream_options": _object(include_usage=_FLAG, continuous_usage_stats=_FLAG),
        # llama.cpp also takes a list of pairs, and `false` to ban a token.
        "logit_bias": _of(
            "object", additionalProperties=bias, propertyNames={"pattern": "^[0-9]+$"}
        )
        if strict
        else _of("object", "array", additionalProperties=bias | {"type": ["number", "boolean"]}),
        **_EXTENSIONS,
        "nvext": _object(None, **_EXTENSIONS, annotations=_TEXTS),
    }


def _prompt(strict: bool) -> Schema:
    item = {"type": ["string", "integer", "array"], "minimum": 0, "minItems": 1, "items": _TOKEN}
    if not strict:
        # llama.cpp mixes text with tokens, and takes objects for images.
        item |= {"type": ["string", "integer", "array", "object"]}
        item |= {"items": {"type": ["integer", "string"], "minimum": 0}}
    return _of("string", "array", *(() if strict else ("object",)), minItems=1, items=item)


def _messages(strict: bool, roles: list[str]) -> Schema:
    parts = {
        "text": _TEXT,
        "refusal": _TEXT,
        "image_url": _object({"url": _TEXT}),
        "input_audio": _object({"data": _TEXT, "format": _TEXT}) if strict else _ANY_OBJECT,
        "file": _ANY_OBJECT,
    }
    if not strict:
        parts["image_url"] |= {"type": ["object", "string"]}
    holds_its_kind = [_when("type", kind, **{kind: schema}) for kind, schema in parts.items()]
    if strict:
        part = _object({"type": _one_of(*parts)}) | {"allOf": holds_its_kind}
        function = _object({"name": _TEXT}, arguments=_TEXT)
    else:
        # vLLM tells a part's type from its members, and finds media that it has cached by `uuid`.
        part = _object(type=_TEXT) | {"type": ["object", "string"]}
        part |= {"if": {"required": ["uuid"]}, "else": {"allOf": holds_its_kind}}
        function = _object(name=_TEXT, arguments=_of("string", "object"))
    role = _of("string", enum=[*ROLES, *roles])
    if not strict:
        role = _TEXT | {"if": {"enum": _RARE_ROLES}, "else": role}
    call = _object({"id": _TEXT, "type": _TEXT} if strict else None, function=function)
    message = _object(
        {"role": role},
        content=_of("string", "array", items=_given(part)),
        name=_TEXT,
        refusal=_TEXT,
        audio=_ANY_OBJECT,
        function_call=function,
        tool_calls=_array(call),
        tool_call_id=_TEXT,
    )
    content = _of("string", "array")
    # In vLLM and SGLang, a system message may bring only `tools`.
    with_content = list(ROLES[:3]) if strict else ["user"]
    message["if"] = {"required": ["role"], "properties": {"role": {"enum": with_content}}}
    message["then"] = _object({"content": content}) if strict else {"required": ["content"]}
    if strict:
        message["allOf"] = [_when("role", "tool", tool_call_id=_TEXT, content=content)]
        message["properties"]["annotations"] = _of("array")
        message["additionalProperties"] = False
    return _array(message, minItems=1)


def _chat(strict: bool) -> dict[str, Schema]:
    name = _of("string", pattern="^[a-zA-Z0-9_-]{1,64}$") if strict else _of("string", minLength=1)
    parameters = _ANY_OBJECT if strict else _of("object", "boolean")
    function = _object({"name": name}, description=_TEXT, parameters=parameters, strict=_FLAG)
    tool = _object({"type": _one_of("function", "custom")}) if strict else _object(type=_TEXT)
    tool |= _of_function(function)
    # "any" is Mistral's word for "required".
    modes = ["none", "auto", "required"] + ([] if strict else ["any"])
    tool_choice = _of(
        "string", "object", allOf=[{"if": {"type": "string"}, "then": {"enum": modes}}]
    )
    tool_choice |= _of_function(_object({"name": _TEXT}))
    formats = {"type": _one_of("text", "json_object", "json_schema")} if strict else None
    response_format = _object(formats, json_schema=_object(schema=_ANY_OBJECT))
    response_format["properties"].setdefault("type", _TEXT)
    metadata = _ANY_OBJECT
    if strict:
        response_format |= _when("type", "json_schema", json_schema=_object({"name": name}))
        value = {"type": "string", "maxLength": 512}
        metadata = _of(
            "object", maxProperties=16, propertyNames={"maxLength": 64}, additionalProperties=value
        )
    else:
        # llama.cpp also reads a schema that stands beside `type`.
        response_format |= _when("type", "json_schema", json_schema=_ANY_OBJECT)
        response_format["if"]["not"] = {"required": ["schema"]}
    fields = {
        "max_completion_tokens": _of("integer", minimum=0 if strict else -1),
        "logprobs": _FLAG,
        "top_logprobs": _between("integer", 0, 20) if strict else _of("integer", minimum=-1),
        "tools": _array(tool),
        "tool_choice": tool_choice,
        "parallel_tool_calls": _FLAG,
        "functions": _array(function, **({"minItems": 1, "maxItems": 128} if strict else {})),
        "function_call": _of("string", "object"),
        "response_format": response_format,
        "metadata": metadata,
        "modalities": _TEXTS,
        "store": _FLAG,
    }
    texts = ("reasoning_effort", "verbosity", "service_tier", "safety_identifier")
    texts_for_cache = ("prompt_cache_key", "prompt_cache_retention")
    objects = ("audio", "prediction", "web_search_options", "prompt_cache_options", "moderation")
    if strict:
        fields |= dict.fromkeys(texts + texts_for_cache, _TEXT) | dict.fromkeys(
            objects, _ANY_OBJECT
        )
    return fields
