"""The errors: those a client is sent, and the one that stops start-up."""

import difflib
from collections.abc import Iterable, Mapping
from typing import Any

_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class Reject(Exception):
    """Raise this to refuse a request. The client gets OpenAI's error object."""

    def __init__(
        self,
        message: str,
        status: int = 400,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        if not 400 <= status <= 599:
            raise ValueError(f"a Reject's status must be between 400 and 599, got {status}")
        super().__init__(message)
        self.message = str(message)
        self.status = status
        self.param = param
        self.code = code
        self.headers = {name: str(value) for name, value in (headers or {}).items()}
        #: The plugin that raised it, if one did.
        self.plugin: str | None = None

    @property
    def json(self) -> dict[str, Any]:
        usual_type = "invalid_request_error" if self.status < 500 else "server_error"
        return {
            "error": {
                "message": self.message,
                "type": _ERROR_TYPES.get(self.status, usual_type),
                "param": self.param,
                "code": self.code,
            }
        }

    def _forget_origin(self) -> None:
        """Its frames refer back to it, and that cycle would keep the whole request in memory."""
        self.__traceback__ = self.__context__ = self.__cause__ = None


class Failure(Reject):
    """Something broke. It reaches the client as a refusal does, and counts as `failed`."""


class Unreachable(Failure):
    """The backend never got the request, so another may be tried."""


class StreamCut(Failure):
    """Raised inside `events` when the backend's stream ends before it is complete."""

    def __init__(self, message: str, status: int = 502) -> None:
        super().__init__(message, status, code="backend_reply_cut")


class StartupError(Exception):
    """A mistake that the person starting tokenweir can fix. Shown without a traceback."""


def suggest(word: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name."""
    names = sorted(known)
    if close := difflib.get_close_matches(word, names, n=1):
        return f"did you mean {close[0]}?"
    return f"choose from {', '.join(names)}" if names else "there are none to choose from"


def error_in(json: Any, status: int, headers: Mapping[str, str] | None = None) -> Reject:
    """The error that a reply or an event reports, as one to raise."""
    error = json.get("response") or json if isinstance(json, dict) else {}
    error = error.get("error") or error
    error = error if isinstance(error, dict) else {"message": error}
    status = status if status >= 400 else 502
    message = error.get("message") or f"The reply was an error, with status {status}."
    param, code = (
        each if isinstance(each := error.get(name), str) else None for name in ("param", "code")
    )
    wait = {"Retry-After": headers["Retry-After"]} if headers and "Retry-After" in headers else {}
    return (Failure if status >= 500 else Reject)(message, status, param, code, wait)


def reports_error(json: Any) -> bool:
    return isinstance(json, dict) and (
        bool(json.get("error"))
        or json.get("object") == "error"
        or json.get("type") in ("error", "response.failed")
    )
