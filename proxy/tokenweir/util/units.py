"""The types of numeric settings: their units and their ranges."""

import re
from typing import Annotated, Any

from msgspec import Meta

Seconds = Annotated[float, "seconds"]
Mebibytes = Annotated[float, "mebibytes"]
Tokens = Annotated[int, "tokens"]
Period = Annotated[Seconds, Meta(gt=0)]
Size = Annotated[Mebibytes, Meta(gt=0)]
Count = Annotated[int, Meta(ge=1)]
#: A description is added to the error for a value that is out of range.
Limit = Annotated[int, Meta(ge=1, description="leave it out for no limit")]

#: For each kind, its units and what one of them is worth.
UNITS: dict[Any, dict[str, float]] = {
    Seconds: {
        "ms|msecs?|milliseconds?": 0.001,
        "s|secs?|seconds?": 1,
        "m|mins?|minutes?": 60,
        "h|hrs?|hours?": 3600,
        "d|days?": 86400,
    },
    # People who write MB for memory mean MiB.
    Mebibytes: {"ki?b?": 1 / 1024, "mi?b?": 1, "gi?b?": 1024},
    # A context of 32k is 32,768 tokens.
    Tokens: {"k": 1024, "m": 1024**2},
}
_PART = r"(\d+\.?\d*|\.\d+) *([a-zA-Z]+) *"
#: One part, or several as in `1h30m`.
QUANTITY = re.compile(f"(?:{_PART})+")


def quantity(text: str, kind: Any) -> float | None:
    """None if the text is not in this kind's units."""
    if not QUANTITY.fullmatch(text):
        return None
    total = 0.0
    for number, unit in re.findall(_PART, text.lower()):
        worth = [each for names, each in UNITS[kind].items() if re.fullmatch(names, unit)]
        if not worth:
            return None
        total += float(number) * worth[0]
    return total
