"""What is kept of a prompt in place of its text: enough to find where the next one differs."""

import hashlib

import msgspec

from tokenweir.text.prefixes.parts import Kind

_HASH_BYTES = 2
_LEAST_STEP = 32


class TextPrint(msgspec.Struct, array_like=True, gc=False):
    """Hashes of a text's beginnings: at every `step` characters, and at each one in `windows`.

    A hash at every character would let anyone guess the text one character at a time. So those are
    few, and all are keyed with a secret that is not stored beside them.
    """

    digest: int
    length: int
    step: int = _LEAST_STEP
    windows: list[tuple[int, int]] = []
    hashes: bytes = b""

    def take_hashes(
        self, text: str, secret: bytes, steps: int, windows: list[tuple[int, int]]
    ) -> None:
        self.step = max(_LEAST_STEP, -(-self.length // steps))
        self.windows = [(start, min(end, self.length)) for start, end in windows]
        self.hashes = b"".join(_hashes(text, self._ends(), secret))

    def first_difference(self, text: str, secret: bytes) -> tuple[int, int]:
        """The first and the last character that may be the first to differ in `text`."""
        same, ends = 0, self._ends()
        for n, (end, found) in enumerate(zip(ends, _hashes(text, ends, secret), strict=True)):
            if found != self.hashes[n * _HASH_BYTES : (n + 1) * _HASH_BYTES]:
                return same, min(end - 1, len(text))
            same = end
        return same, min(self.length, len(text))

    def _ends(self) -> list[int]:
        ends = {*range(self.step, self.length, self.step), self.length}
        for start, end in self.windows:
            ends.update(range(max(start, 1), end + 1))
        return sorted(ends)


def _hashes(text: str, ends: list[int], secret: bytes) -> list[bytes]:
    running, start, hashes = hashlib.blake2b(digest_size=_HASH_BYTES, key=secret), 0, []
    for end in ends:
        running.update(text[start:end].encode(errors="surrogatepass"))
        hashes.append(running.digest())
        start = end
    return hashes


class PartPrint(msgspec.Struct, array_like=True, gc=False):
    kind: Kind
    digest: int
    texts: list[TextPrint]


class Fingerprint(msgspec.Struct, array_like=True, gc=False):
    """From `Prompt.fingerprint()`. It is a msgspec struct, so msgspec can store it."""

    parts: list[PartPrint]
    #: The digests of the last lines of a prompt that has no turns.
    ending: list[int]
    #: Tells whether the hashes of characters were made with the secret at hand.
    secret_id: str = ""


def id_of(secret: bytes) -> str:
    return hashlib.blake2b(b"id", digest_size=4, key=secret).hexdigest() if secret else ""
