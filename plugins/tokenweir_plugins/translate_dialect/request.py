from dataclasses import dataclass
from typing import Any, NoReturn

from tokenweir import Reject


@dataclass
class Request:
    """A request on its way to a server whose dialect is known."""

    body: dict[str, Any]
    endpoint: str
    backend: str
    dialect: str

    def refuse(self, name: str, how: str = "") -> NoReturn:
        how = how or f" on the {self.endpoint} endpoint"
        message = f"Backend {self.backend} ({self.dialect}) cannot honour {name}{how}"
        # For this code, Anthropic's SDKs send the whole history instead.
        code = "thread_not_found" if name == "thread" else "unsupported_parameter"
        raise Reject(message, param=name, code=code)
