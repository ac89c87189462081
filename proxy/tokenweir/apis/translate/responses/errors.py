"""Any server's error in the forms of the Responses API."""

from tokenweir.apis.translate.base import Json
from tokenweir.apis.translate.chat_errors import ChatError
from tokenweir.util.errors import Reject

_PARAMS = {
    "messages": "input",
    "max_tokens": "max_output_tokens",
    "max_completion_tokens": "max_output_tokens",
    "response_format": "text.format",
    "reasoning_effort": "reasoning.effort",
    "verbosity": "text.verbosity",
}


def is_context_full(error: ChatError) -> bool:
    return error.overflow is not None and not error.overflow.is_limit_at_fault


def as_http_error(status: int, error: ChatError) -> tuple[int, Json]:
    if is_context_full(error):
        reject = Reject(error.message, 400, "input", "context_length_exceeded")
    elif error.overflow:  # Compacting would not help.
        reject = Reject(error.message, 400, "max_output_tokens", "invalid_value")
    else:
        root = (error.param or "").partition("[")[0].partition(".")[0]
        status = status if 400 <= status <= 599 else 502
        reject = Reject(error.message, status, _PARAMS.get(root, error.param), error.code)
    return reject.status, reject.json


def as_response_error(status: int, error: ChatError) -> Json:
    """Codex compacts on the first code, gives up on the next two, and tries again on the rest."""
    if is_context_full(error):
        code = "context_length_exceeded"
    elif error.code == "insufficient_quota":
        code = "insufficient_quota"
    elif error.overflow or (400 <= status < 500 and status not in (408, 409, 429)):
        code = "invalid_prompt"
    elif status == 429 or error.code == "rate_limit_exceeded":
        code = "rate_limit_exceeded"
    else:
        code = "server_error"
    return {"code": code, "message": error.message}
