"""Bytes that may be JSON: parsed on first use, and written anew only when they were changed."""

from typing import Any

from tokenweir.util import jsonio

UNPARSED: Any = object()


class Payload:
    # Defaults on the class make an instance cheap, and there is one for every token.
    _json_types: tuple[type, ...] = (dict,)

    _bytes: bytes | None = None
    _json: Any = UNPARSED
    # Whether a plugin has had the parsed value in its hands, and so may have edited it.
    _lent = False

    @property
    def json(self) -> Any:
        """The parsed JSON, or `{}` when there is none. Edit it in place, or assign to it."""
        self._lent = True
        if self._json is UNPARSED:
            self._json = self._parse()
        return self._json

    @json.setter
    def json(self, value: Any) -> None:
        self._json = value
        self._lent = True

    def _peek(self) -> Any:
        """The parsed JSON for the core, which only reads it."""
        if self._json is UNPARSED:
            self._json = self._parse()
        return self._json

    def _json_or_text(self) -> Any:
        """For an error, which a gateway may write as plain text or HTML."""
        return self._peek() or (self._bytes or b"").decode(errors="replace")

    def _parse(self) -> Any:
        try:
            value = jsonio.loads(self._bytes, "replace") if self._bytes else None
        except ValueError:
            return {}
        return value if isinstance(value, self._json_types) else {}

    def _current_bytes(self) -> bytes | None:
        """The very object `_bytes`, unless the JSON was edited."""
        if not self._lent:
            return self._bytes
        # Encodings are compared, since to Python 1, 1.0 and true are equal and order is nothing.
        encoded = jsonio.dumps(self._json)
        if encoded == self._bytes or encoded == jsonio.dumps(self._parse()):
            return self._bytes
        return encoded
