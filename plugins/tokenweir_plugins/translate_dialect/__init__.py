import functools
from dataclasses import dataclass
from typing import Any

from tokenweir import Backend, Exchange, Reject, TranslationEdits, hookimpl, without_billing_line
from tokenweir_plugins._extension_fields import EXTENSION_FIELDS, GUIDES, is_off
from tokenweir_plugins._off_loop import in_thread_if_large
from tokenweir_plugins.translate_dialect.constraints import (
    FORMAT_HOLDERS,
    PLAIN_FIELDS,
    constraints_in,
)
from tokenweir_plugins.translate_dialect.fields import AT_RISK, LENGTHS, adapt_fields, is_in_force
from tokenweir_plugins.translate_dialect.request import Request
from tokenweir_plugins.translate_dialect.spellings import KNOWN_DIALECTS, respell
from tokenweir_plugins.translate_dialect.tool_choice import adapt_tool_choice

# These may need translating whatever their value is.
_RESPELT = frozenset({*EXTENSION_FIELDS, *PLAIN_FIELDS, "structured_outputs", "response_format"})
_RESPELT |= {"max_completion_tokens", "n_predict", *FORMAT_HOLDERS.values()}
_SELF_HOSTED = frozenset(KNOWN_DIALECTS) - {"openai"}
_CAN_CONTINUE = _SELF_HOSTED - {"ollama"} | {"tokenweir"}
_WATCHED = _RESPELT | AT_RISK | {"tool_choice"}


@dataclass
class TranslateDialect:
    """Rewrite a request in the backend's own spelling, or refuse what it would ignore."""

    @hookimpl(trylast=True)
    async def on_forward(self, exchange: Exchange) -> None:
        body, backend = exchange.body, exchange.backend
        # What llama.cpp has as its native endpoints is, for this purpose, a form of completions.
        endpoint = "completions" if exchange.endpoint == "native" else exchange.endpoint
        if backend is None:
            return
        if backend.is_translated:
            if exchange.generates:
                TranslationEdits.of(exchange).request.append(
                    functools.partial(_adapt, backend, "chat")
                )
            return
        if exchange.client_endpoint == "messages" and body.get("continue_final_message"):
            await _check_prefill(backend)
        is_messages = endpoint == "messages" or exchange.path.endswith("/messages/count_tokens")
        if (
            is_messages
            and (stripped := without_billing_line(body)) is not body
            and await backend.identify(insist=False) in _SELF_HOSTED
        ):
            exchange.body = body = stripped
        if exchange.generates and _depends_on_server(body, endpoint):
            await _adapt(backend, endpoint, body)


async def _check_prefill(backend: Backend) -> None:
    """The request was translated for the route's first backend, and this may be a fallback."""
    if await backend.identify(insist=False) not in _CAN_CONTINUE:
        message = f"Backend {backend.name} cannot continue an assistant message (prefill)."
        raise Reject(message, param="messages", code="unsupported_parameter")


async def _adapt(backend: Backend, endpoint: str, body: dict[str, Any]) -> None:
    if not _depends_on_server(body, endpoint):
        return
    constraints = constraints_in(body, endpoint)
    # An API's own fields go to a server that cannot be identified, since most have them.
    at_stake = [each.field for each in constraints if each.is_an_extension]
    at_stake += [name for name in LENGTHS if body.get(name)]
    dialect = await backend.identify(insist=bool(at_stake or body.get("repetition_penalty")))
    if dialect is None and at_stake:
        message = (
            f"Backend {backend.name} did not say what server it is, so {at_stake[0]} "
            "might be ignored. Try again, or set the backend's `dialect`."
        )
        raise Reject(message, 503, at_stake[0], "dialect_unknown")
    if dialect not in KNOWN_DIALECTS:
        for name in GUIDES:
            if body.get(name) is not None and is_off(name, body[name]):
                del body[name]
        return
    request = Request(body, endpoint, backend.name, dialect)
    adapt_fields(request)
    adapt_tool_choice(request)
    await in_thread_if_large(
        [each.value for each in constraints if each.is_an_extension],
        lambda: respell(request, constraints),
    )


def _depends_on_server(body: dict[str, Any], endpoint: str) -> bool:
    """Most requests mean the same to every server, and need not wait to learn which it is."""
    for name in _WATCHED.intersection(body):
        if name == "tool_choice":
            matters = body[name] not in (None, "auto", {"type": "auto"})
        elif name == "stop":
            matters = body[name] and (endpoint == "responses" or _is_bare_stop(body, endpoint))
        else:
            matters = name in _RESPELT or is_in_force(body, name)
        if matters:
            return True
    return body.get("max_tokens") == -1


def _is_bare_stop(body: dict[str, Any], endpoint: str) -> bool:
    return endpoint == "completions" and isinstance(body["stop"], str)
