"""GET /usage: what the calling key has used."""

import contextlib
import datetime
import logging
from typing import Any
from urllib.parse import parse_qs

from tokenweir import Exchange, Reject
from tokenweir_plugins.usage.connections import Address
from tokenweir_plugins.usage.database import Database
from tokenweir_plugins.usage.ledger import PATIENCE, Blocking, said
from tokenweir_plugins.usage.report import read_groups, read_moment, report

log = logging.getLogger("tokenweir")
_MOST_READS_A_KEY = 4


class Page:
    """It has a connection of its own, so that no reader delays the rows."""

    def __init__(self, address: Address, zone: datetime.tzinfo) -> None:
        self._address, self._zone = address, zone
        self._database, self._blocking = Database(address), Blocking()
        self._readers: list[str] = []

    async def read(self, exchange: Exchange) -> dict[str, Any]:
        # Without keys, it has the requests that had no key.
        key, query = exchange.key_name or "", parse_qs(exchange.query)
        try:
            if query.keys() - {"since", "until", "by"}:
                raise ValueError(
                    "This page takes since, until and by, and shows only your own key."
                )
            since = read_moment("since", query.get("since", ["month"])[-1], self._zone)
            until = read_moment("until", query.get("until", [None])[-1], self._zone)
            by = read_groups(query.get("by", ["model"]))
        except ValueError as error:
            raise Reject(str(error)) from None
        if self._readers.count(key) >= _MOST_READS_A_KEY:
            message = f"A key may read its usage {_MOST_READS_A_KEY} times at once."
            raise Reject(message, 429, headers={"Retry-After": "1"})
        self._readers.append(key)
        try:
            asked = ([self._database], self._zone, since, until, by, key)
            found = await self._blocking.run(PATIENCE, report, *asked)
        except Exception as error:
            log.warning("usage: cannot read %s: %s", self._address, said(error))
            raise Reject("The usage database cannot be read now.", 503) from None
        finally:
            self._readers.remove(key)
        start = datetime.datetime.fromtimestamp(since, self._zone).isoformat()
        return {"key": exchange.key_name, "since": start, **found}

    async def close(self) -> None:
        with contextlib.suppress(TimeoutError):
            await self._blocking.run(0.5, self._database.close)
