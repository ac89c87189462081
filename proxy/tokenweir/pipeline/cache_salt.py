"""Give each key a prefix cache of its own.

A server reuses the work for a prefix that it has seen, and both `cached_tokens` and the speed show
that. With a shared cache, a key could guess another's prompt piece by piece.
"""

import hmac
from typing import Any

from tokenweir.config.keys import Keys
from tokenweir.core.exchange import Exchange
from tokenweir.util import jsonio

_TENANT = "x-tenant-id"
_TAKE_A_SALT = frozenset({"tokenweir", "vllm", "vllm-legacy", "vllm-any", "sglang"})


def fields(keys: Keys, exchange: Exchange, dialect: str | None, url: str | None) -> dict[str, Any]:
    """What to send in place of the request's own salt, which stays a part of it."""
    body, name = exchange.body, str(exchange.key_name)
    nvext = body["nvext"] if isinstance(body.get("nvext"), dict) else {}
    # Keyed with the secret, so that no one who reaches the server some other way can use it.
    secret = keys.by_name[name].key[0] if name in keys.by_name else ""
    # On Dynamo, this header takes the place of any other salt.
    tenants = exchange.headers.popall(_TENANT, []) if dialect == "dynamo" else []
    chosen = [body.get("cache_salt"), nvext.get("cache_salt"), *map(str, tenants)]
    salt = hmac.digest(secret.encode(), jsonio.dumps(["cache salt", name, chosen]), "sha256").hex()
    if tenants:
        exchange.headers[_TENANT] = salt
    if dialect == "dynamo" and exchange.generates:
        at_root = {"cache_salt": salt} if "cache_salt" in body else {}
        return at_root | {"nvext": nvext | {"cache_salt": salt}}
    # A server that has not said what it is may have a cache. A hosted API would refuse the field.
    may_take_it = dialect is None and not (url or "").startswith("https:")
    return {"cache_salt": salt} if dialect in _TAKE_A_SALT or may_take_it else {}
