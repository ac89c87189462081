"""The chaos run's clients. Each request gives what became of it, in words."""

import asyncio
import collections
import gzip
import itertools
import json
import random
import re
import time

import aiohttp

from chaos_trouble import BETWEEN_KILLS

COMPLETE, HUNG_UP, CUT = "complete", "hung up", "cut, with an error event"
OUT_OF_RETRIES = "502, having lost every replica over two rounds of killing"
WORKER_LOST = "broke off with its frozen worker"
TURNED_AWAY = "turned away with a 429 or 503"
DISCONNECTED = "disconnected"
#: The run's `timeouts.send`.
SEND_TIMEOUT = 5
# No request of the run has a reason to take this long.
_PATIENCE = 120
_LARGE_MIB = 30


class Clients:
    def __init__(self, session, url, until, worker_freezes):
        self._session, self._url, self._until = session, url, until
        self._worker_freezes = worker_freezes
        self._numbers = itertools.count()
        #: For each kind of client, how often each thing became of its requests.
        self.outcomes = collections.defaultdict(collections.Counter)
        self.polite_served_at = []
        padded = _body("<0>", 1, False) | {"padding": " " * _LARGE_MIB * 2**20}
        self._large = gzip.compress(json.dumps(padded).encode())

    async def keep_asking(self, ask, pause=0):
        await asyncio.sleep(random.random() * 5)
        while time.monotonic() < self._until:
            await self._note(ask)
            await asyncio.sleep(pause)

    async def ask_steadily(self, ask):
        """Without waiting for the last request, which a frozen worker may have."""
        async with asyncio.TaskGroup() as requests:
            while time.monotonic() < self._until:
                requests.create_task(self._note(ask))
                await asyncio.sleep(0.2)

    async def _note(self, ask):
        began = time.monotonic()
        try:
            async with asyncio.timeout(_PATIENCE):
                outcome = await ask(next(self._numbers))
        except TimeoutError:
            outcome = "never ended"
        except aiohttp.ClientError as error:
            was_frozen = any(began < end + 1 for _, end in self._worker_freezes)
            outcome = WORKER_LOST if was_frozen else f"broke off with {type(error).__name__}"
        self.outcomes[ask.__name__][outcome] += 1

    async def load(self, number):
        chance = random.Random(number)
        count, streamed = chance.randrange(10, 60), chance.random() < 0.95
        try:
            async with asyncio.timeout(chance.uniform(0, 2) if chance.random() < 0.1 else None):
                return await self._count_tokens("load", number, count, streamed)
        except TimeoutError:
            return HUNG_UP

    async def polite(self, number):
        outcome = await self._count_tokens("polite", number, 1, False)
        if outcome == COMPLETE:
            self.polite_served_at.append(time.monotonic())
        return outcome

    async def engine(self, number):
        body = _body(f"<{number}>", 20, True) | {"model": "local"}
        async with self._post("load", json=body) as response:
            data = await response.read()
        if response.status != 200:
            return f"failed with status {response.status}"
        return COMPLETE if data.endswith(b"data: [DONE]\n\n") else _kind_of_cut(data)

    async def stalling(self, _):
        """Asks for more than the sockets' buffers hold, and does not read it."""
        # Linux lets the two grow to 36 MiB on a connection that has been read quickly before.
        body = _body("x" * 2**19, 80, True) | {"messages": [{"role": "user", "content": "hi"}]}
        async with self._post("stalling", json=body) as response:
            await asyncio.sleep(20 + SEND_TIMEOUT)
            try:
                data = await response.read()
            except aiohttp.ClientError:
                return DISCONNECTED
        return "was waited for" if data.endswith(b"data: [DONE]\n\n") else _kind_of_cut(data)

    async def large(self, _):
        sent = {"Content-Encoding": "gzip", "Content-Type": "application/json"}
        async with self._post("large", sent, data=self._large) as response:
            data = await response.read()
        if response.status in (429, 503) and b'"error"' in data:
            return TURNED_AWAY
        return COMPLETE if b"<0>" in data else f"failed with status {response.status}"

    async def status_of(self, key):
        try:
            async with self._post(key, json=_body("<0>", 1, False)) as response:
                return response.status
        except aiohttp.ClientError:
            return None

    async def _count_tokens(self, key, number, count, streamed):
        token, began = f"<{number}>", time.monotonic()
        async with self._post(key, json=_body(token, count, streamed)) as response:
            data = await response.read()
        tokens = re.findall(r"<\d+>", data.decode())
        if set(tokens) - {token} or len(tokens) > count:
            return "got tokens that were not its own"
        if response.status == 502 and time.monotonic() - began > BETWEEN_KILLS:
            return OUT_OF_RETRIES
        if not tokens:
            return f"failed having received nothing, with status {response.status}"
        if len(tokens) == count and (data.endswith(b"data: [DONE]\n\n") or not streamed):
            return COMPLETE
        return _kind_of_cut(data)

    def _post(self, key, headers=None, **options):
        sent = {"Authorization": f"Bearer {key}", **(headers or {})}
        return self._session.post(f"{self._url}/v1/chat/completions", headers=sent, **options)


def _body(token, count, streamed):
    body = {"model": "m", "messages": [{"role": "user", "content": token}], "user": token}
    return body | {"max_tokens": count, "stream": streamed}


def _kind_of_cut(data):
    return CUT if b'"error"' in data.rstrip().rpartition(b"\n")[2] else "cut, with no error"
