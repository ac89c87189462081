"""The order of the samplers, from the lists that llama.cpp, KoboldCpp and others take."""

from typing import Any

from tokenweir.engine.scheduling.sampling_settings import USUAL_ORDER
from tokenweir.util.errors import Reject

# KoboldCpp names them by number, and llama.cpp also by letter.
_NAMES: dict[str, tuple[object, ...]] = {
    "penalties": (6, "e", "repetition_penalty", "presence_penalty", "frequency_penalty"),
    "dry": ("d",),
    "top_n_sigma": ("s",),
    "top_k": (0, "k", "top_p_top_k"),
    "typical_p": (4, "y", "typ", "typ_p", "typical"),
    "top_p": (2, "p", "nucleus", "top_p_top_k"),
    "min_p": (2, "m"),
    "xtc": ("x",),
    "temperature": (5, "t", "temp"),
    "adaptive_p": ("a",),
    "infill": ("i",),
}
_LISTS = ("samplers", "sampler_priority", "sampler_order")


def sampler_order(body: dict[str, Any]) -> tuple[str, ...]:
    """A name that is not ours is passed over: its sampler is refused unless it is off."""
    field = next((name for name in _LISTS if body.get(name)), None)
    order = _listed(body[field], field) if field else list(USUAL_ORDER)
    # Only in llama.cpp's list does leaving a sampler out turn it off. The penalties stay: they
    # are off unless the request sets them, and its older lists had no name for them.
    for at, stage in enumerate(("penalties",) if field == "samplers" else USUAL_ORDER):
        if stage not in order:
            order.insert(order.index(USUAL_ORDER[at - 1]) + 1 if at else 0, stage)
    is_last = body.get("temperature_last")
    if "temperature" in order and (is_last or (is_last is False and not field)):
        order.remove("temperature")
        order.insert(len(order) if is_last else order.index("top_n_sigma") + 1, "temperature")
    return tuple(order)


def _listed(given: Any, field: str) -> list[str]:
    if isinstance(given, str):
        is_letters = given.isalpha() and not _meant_by(given)
        given = list(given) if is_letters else given.replace(",", " ").replace(";", " ").split()
    names = given[:256] if isinstance(given, list) else []
    if order := list(dict.fromkeys(stage for name in names for stage in _meant_by(name))):
        return order
    raise Reject(f"{field} must list some of {', '.join(_NAMES)}", param=field)


def _meant_by(name: object) -> list[str]:
    name = name.replace("-", "_") if isinstance(name, str) else name
    return [stage for stage, others in _NAMES.items() if name == stage or name in others]
