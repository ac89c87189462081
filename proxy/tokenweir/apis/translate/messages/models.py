"""The list of models, in Anthropic's shape."""

from collections.abc import Iterable
from datetime import UTC, datetime

from tokenweir.apis.translate.base import Json

_CONTEXT_NAMES = ("max_input_tokens", "max_model_len", "context_window", "context_length")
_YEAR_3000 = 32_503_680_000


def model_entry(entry: Json) -> Json:
    """From an entry of OpenAI's list. One that is in Anthropic's shape keeps its members."""
    created = entry.get("created")
    seconds = created if isinstance(created, int | float) and 0 < created < _YEAR_3000 else 0
    contexts = (size for name in _CONTEXT_NAMES if type(size := entry.get(name)) is int)
    model = {
        "type": "model",
        "id": entry.get("id"),
        "display_name": entry.get("display_name") or entry.get("id"),
        "created_at": f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%dT%H:%M:%SZ}",
        "lifecycle": "active",
        "max_input_tokens": next(contexts, None),
    }
    return model | entry if entry.get("type") == "model" else model


def model_list(entries: Iterable[Json]) -> Json:
    models = [model_entry(entry) for entry in entries]
    return {
        "data": models,
        "has_more": False,
        "first_id": models[0]["id"] if models else None,
        "last_id": models[-1]["id"] if models else None,
    }
