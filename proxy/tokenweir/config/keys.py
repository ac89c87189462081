"""Client keys: whose a request is, and what it may ask for."""

import hashlib
import hmac
import re
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import NamedTuple

from tokenweir.config.typed_yaml import Node
from tokenweir.net import headers
from tokenweir.util.errors import Reject
from tokenweir.util.units import Limit

# Other tools' ways to name a variable, which would make a key that anyone can guess.
_UNFILLED = re.compile(r"\$[A-Z_][A-Z0-9_]*|\$[({].*[)}]|\{\{.*\}\}|%\w+%|os\.environ/\w+")


class Quota(NamedTuple):
    requests_per_minute: int | None
    tokens_per_minute: int | None
    max_concurrent: int | None


@dataclass
class Key:
    #: More than one while a key is being replaced.
    key: list[str] = field(repr=False)
    models: list[str] | None = None
    requests_per_minute: Limit | None = None
    tokens_per_minute: Limit | None = None
    max_concurrent: Limit | None = None
    #: Whether /metrics shows this key every series, and not only its own.
    all_metrics: bool = False

    def __post_init__(self) -> None:
        self.key = [secret.strip() for secret in self.key]
        if not self.key or not all(re.fullmatch(r"[!-~]+", secret) for secret in self.key):
            raise ValueError("key: is empty, or holds spaces or characters outside ASCII")
        if any(map(_UNFILLED.fullmatch, self.key)):
            raise ValueError('key: names a variable that is not filled in; write "${NAME}"')
        quota = Quota(self.requests_per_minute, self.tokens_per_minute, self.max_concurrent)
        self.quota = quota if any(quota) else None

    def allows(self, model: str) -> bool:
        return self.models is None or any(
            model == pattern or fnmatchcase(model, pattern) for pattern in self.models
        )

    def check(self, model: str | None) -> None:
        if not self.allows(model or ""):
            asked = f"the model {model[:200]!r}" if model else "a request that names no model"
            allowed = ", ".join(self.models or ["nothing"])
            message = f"This key does not allow {asked}. It allows: {allowed}."
            raise Reject(message, 403, "model", "model_not_allowed")


class Keys:
    def __init__(self, node: Node | None = None) -> None:
        """No error here quotes a value, which may be a secret in the wrong place."""
        self.by_name: dict[str, Key] = {}
        self._digests: dict[bytes, tuple[bytes, str]] = {}
        if node is not None and not (node.is_mapping or node.is_null):
            raise node.error('give each key a name, as in `team-a: {key: "${TEAM_A_KEY}"}`')
        # Or revoking the last key would let everyone in.
        if node is not None and not node.members():
            raise node.error("lists no key; to serve without keys, leave `keys:` out")
        for name, (place, value) in node.members().items() if node else ():
            if value.is_mapping and "key" not in value.members():
                raise place.error("needs `key: SECRET`")
            try:
                key = value.build(Key) if value.is_mapping else Key(value.read(list[str]))
            except ValueError as error:
                raise place.error(str(error).removeprefix("key: ")) from None
            self.by_name[name] = key
            for digest in map(_digest, key.key):
                if (owner := self._digests.setdefault(digest[:8], (digest, name))[1]) != name:
                    raise place.error(f"has the same key as {owner}")

    def __bool__(self) -> bool:
        return bool(self.by_name)

    def authenticate(self, sent: headers.Headers) -> str:
        """The name of the key among these headers, which then hold no credentials."""
        scheme, _, token = sent.get("Authorization", "").partition(" ")
        offered = [token] if scheme.lower() == "bearer" else []
        offered += [sent[name] for name in ("api-key", "x-api-key") if name in sent]
        for name in headers.CREDENTIALS:
            sent.popall(name, None)
        # How long the look-up takes depends on a digest, which tells nothing about the key.
        for digest in (_digest(secret.strip()) for secret in offered):
            known, owner = self._digests.get(digest[:8], (b"", ""))
            if hmac.compare_digest(digest, known):
                return owner
        problem = "This API key is not valid." if offered else "An API key is required."
        raise Reject(
            f"{problem} Send one as `Authorization: Bearer KEY`, `api-key` or `x-api-key`.",
            401,
            code="invalid_api_key",
            headers={"WWW-Authenticate": "Bearer"},
        )


def _digest(secret: str) -> bytes:
    return hashlib.sha256(secret.encode(errors="replace")).digest()
