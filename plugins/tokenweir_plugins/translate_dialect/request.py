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
        raise Reject(message, param=name, code="unsupported_parameter")
