"""JSON Schemas of requests."""

from tokenweir_plugins.validate import agent_schemas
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
    one_of,
    when,
)

ROLES = ("system", "developer", "user", "assistant", "tool", "function")
# Roles in some models' templates, and OpenAI's as SGLang and Ollama also let them be written.
_RARE_ROLES = ["ipython", "observation", "control", "document", "latest_reminder", "root", "model"]
# As conversations that began at Cohere or in LangChain have them.
_RARE_ROLES += ["CHATBOT", "chatbot", "human", "ai"]
_RARE_ROLES += [spell(role) for role in ROLES for spell in (str.title, str.upper)]
_RESULT_ROLES = ["tool", "function"]


def _of_function(function: Schema) -> Schema:
    """If `type` is "function", or is left out for that, `function` is required."""
    condition = {"type": "object", "properties": {"type": {"enum": ["function", None]}}}
    return {"if": condition, "then": object_of({"function": function})}


_TOKEN = {"type": "integer", "minimum": 0}

_EXTENSIONS = {
    "ignore_eos": FLAG,
    "min_tokens": of("integer", minimum=0),
    "top_k": of("integer", minimum=-1),
    "min_p": between("number", 0, 1),
    "repetition_penalty": of("number", exclusiveMinimum=0),
    "guided_json": of("object", "string"),
    "guided_regex": TEXT,
    "guided_choice": TEXTS,
    "guided_grammar": TEXT,
    "guided_decoding_backend": TEXT,
    "guided_whitespace_pattern": TEXT,
}


def request_schemas(strict: bool, roles: list[str]) -> dict[str, Schema]:
    """The schema for each endpoint. `strict` adds the rules that only OpenAI itself enforces."""
    common = {"model": TEXT, "user": TEXT, "response_fields": TEXTS, "requested_fields": TEXTS}
    shared = common | _generation(strict)
    prompt = _prompt(strict)
    schemas = {
        "chat": object_of({"messages": _messages(strict, roles)}, **shared, **_chat(strict)),
        "completions": object_of(
            {"prompt": prompt},
            **shared,
            best_of=between("integer", 0, 20 if strict else 128),
            echo=FLAG,
            logprobs=between("integer", 0, 5) if strict else _logprobs_of_completions(),
            suffix=TEXT,
        ),
        "embeddings": object_of(
            {"input": prompt | ({"maxItems": 2048, "minLength": 1} if strict else {})},
            **common,
            nvext=object_of(annotations=TEXTS),
            dimensions=of("integer", minimum=1),
            encoding_format=one_of("float", "base64") if strict else TEXT,
        ),
    }
    role = _role(strict, roles)
    schemas["responses"] = agent_schemas.responses(strict, shared, role)
    schemas["messages"] = agent_schemas.messages(strict, shared, role)
    # OpenAI requires the prompt, but lets it be null.
    schemas["completions"]["properties"]["prompt"] = prompt
    if strict:
        for schema in schemas.values():
            schema["required"].append("model")
            schema["properties"]["model"] = given(TEXT)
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
    return of("integer", "boolean", minimum=-1)


def _generation(strict: bool) -> dict[str, Schema]:
    bias = {"type": "number", "minimum": -100, "maximum": 100}
    stop = of("string", "array", items={"type": "string"})
    return {
        "temperature": between("number", 0, 2),
        "top_p": between("number", 0, 1),
        "frequency_penalty": between("number", -2, 2),
        "presence_penalty": between("number", -2, 2),
        "n": between("integer", 1, 128),
        "max_tokens": of("integer", minimum=0 if strict else -1),
        "seed": between("integer", -(2**63), 2**63 - 1) if strict else of("integer"),
        "stop": stop | {"minItems": 1, "maxItems": 4} if strict else stop,
        "stream": FLAG,
        "stream_options": object_of(include_usage=FLAG, continuous_usage_stats=FLAG),
        # llama.cpp also takes a list of pairs, and `false` to ban a token.
        "logit_bias": of("object", additionalProperties=bias, propertyNames={"pattern": "^[0-9]+$"})
        if strict
        else of("object", "array", additionalProperties=bias | {"type": ["number", "boolean"]}),
        **_EXTENSIONS,
        "nvext": object_of(None, **_EXTENSIONS, annotations=TEXTS),
    }


def _prompt(strict: bool) -> Schema:
    item = {"type": ["string", "integer", "array"], "minimum": 0, "minItems": 1, "items": _TOKEN}
    if not strict:
        # llama.cpp mixes text with tokens, and takes objects for images.
        item |= {"type": ["string", "integer", "array", "object"]}
        item |= {"items": {"type": ["integer", "string"], "minimum": 0}}
    return of("string", "array", *(() if strict else ("object",)), minItems=1, items=item)


def _role(strict: bool, roles: list[str]) -> Schema:
    role = of("string", enum=[*ROLES, *roles])
    return role if strict else TEXT | {"if": {"enum": _RARE_ROLES}, "else": role}


def _messages(strict: bool, roles: list[str]) -> Schema:
    parts = {
        "text": TEXT,
        "refusal": TEXT,
        "image_url": object_of({"url": TEXT}),
        "input_audio": object_of({"data": TEXT, "format": TEXT}) if strict else ANY_OBJECT,
        "file": ANY_OBJECT,
    }
    if not strict:
        parts["image_url"] |= {"type": ["object", "string"]}
    holds_its_kind = [when("type", kind, **{kind: schema}) for kind, schema in parts.items()]
    if strict:
        part = object_of({"type": one_of(*parts)}) | {"allOf": holds_its_kind}
        function = object_of({"name": TEXT}, arguments=TEXT)
    else:
        # vLLM tells a part's type from its members, and finds media that it has cached by `uuid`.
        part = object_of(type=TEXT) | {"type": ["object", "string"]}
        part |= {"if": {"required": ["uuid"]}, "else": {"allOf": holds_its_kind}}
        function = object_of(name=TEXT)
    call = object_of({"id": TEXT, "type": TEXT} if strict else None, function=function)
    content = of("string", "array", items=given(part))
    message = object_of(
        {"role": _role(strict, roles)},
        content=content if strict else {},
        name=TEXT,
        refusal=TEXT,
        audio=ANY_OBJECT,
        function_call=function,
        tool_calls=array_of(call),
        tool_call_id=TEXT if strict else of("string", "integer"),
    )
    if not strict:
        # Elsewhere a tool's result may be any JSON.
        is_result = {"required": ["role"], "properties": {"role": {"enum": _RESULT_ROLES}}}
        message["allOf"] = [{"if": is_result, "else": {"properties": {"content": content}}}]
    content = of("string", "array")
    # In vLLM and SGLang, a system message may bring only `tools`.
    with_content = list(ROLES[:3]) if strict else ["user"]
    message["if"] = {"required": ["role"], "properties": {"role": {"enum": with_content}}}
    # Gemini has `parts` in its place.
    has_content = {"if": {"required": ["parts"]}, "else": {"required": ["content"]}}
    message["then"] = object_of({"content": content}) if strict else has_content
    if strict:
        message["allOf"] = [when("role", "tool", tool_call_id=TEXT, content=content)]
        message["properties"]["annotations"] = of("array")
        message["additionalProperties"] = False
    return array_of(message, minItems=1)


def _chat(strict: bool) -> dict[str, Schema]:
    name = of("string", pattern="^[a-zA-Z0-9_-]{1,64}$") if strict else of("string", minLength=1)
    parameters = ANY_OBJECT if strict else of("object", "boolean")
    function = object_of({"name": name}, description=TEXT, parameters=parameters, strict=FLAG)
    tool = object_of({"type": one_of("function", "custom")}) if strict else object_of(type=TEXT)
    tool |= _of_function(function)
    # "any" is Mistral's word for "required".
    modes = ["none", "auto", "required"] + ([] if strict else ["any"])
    tool_choice = of(
        "string", "object", allOf=[{"if": {"type": "string"}, "then": {"enum": modes}}]
    )
    tool_choice |= _of_function(object_of({"name": TEXT}))
    formats = {"type": one_of("text", "json_object", "json_schema")} if strict else None
    response_format = object_of(formats, json_schema=object_of(schema=ANY_OBJECT))
    response_format["properties"].setdefault("type", TEXT)
    metadata = ANY_OBJECT
    if strict:
        response_format |= when("type", "json_schema", json_schema=object_of({"name": name}))
        value = {"type": "string", "maxLength": 512}
        metadata = of(
            "object", maxProperties=16, propertyNames={"maxLength": 64}, additionalProperties=value
        )
    else:
        # llama.cpp also reads a schema that stands beside `type`.
        response_format |= when("type", "json_schema", json_schema=ANY_OBJECT)
        response_format["if"]["not"] = {"required": ["schema"]}
    fields = {
        "max_completion_tokens": of("integer", minimum=0 if strict else -1),
        "logprobs": FLAG,
        "top_logprobs": between("integer", 0, 20) if strict else of("integer", minimum=-1),
        "tools": array_of(tool),
        "tool_choice": tool_choice,
        "parallel_tool_calls": FLAG,
        "functions": array_of(function, **({"minItems": 1, "maxItems": 128} if strict else {})),
        "function_call": of("string", "object"),
        "response_format": response_format,
        "metadata": metadata,
        "modalities": TEXTS,
        "store": FLAG,
    }
    texts = ("reasoning_effort", "verbosity", "service_tier", "safety_identifier")
    texts_for_cache = ("prompt_cache_key", "prompt_cache_retention")
    objects = ("audio", "prediction", "web_search_options", "prompt_cache_options", "moderation")
    if strict:
        fields |= dict.fromkeys(texts + texts_for_cache, TEXT) | dict.fromkeys(objects, ANY_OBJECT)
    return fields
