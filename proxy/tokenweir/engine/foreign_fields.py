"""Other servers' sampling fields. Each is read as one of ours, or refused unless it is off.

A field that only tunes a sampler, such as `smoothing_curve`, needs no entry: it does
nothing while that sampler is off.
"""

import contextlib
from typing import Any

from tokenweir.util import jsonio
from tokenweir.util.errors import Reject

Json = dict[str, Any]


def _each(names: str, *harmless: Any) -> dict[str, tuple[Any, ...]]:
    return dict.fromkeys(names.split(), harmless)


# Fields that would change the answer, with the values at which they do not. Null is always one.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    **_each("tfs tfs_z", 1, 0),
    **_each("length_penalty encoder_repetition_penalty guidance_scale cfg_scale num_beams", 1),
    **_each("top_a skew repetition_decay n_probs", 0),
    **_each("epsilon_cutoff eta_cutoff smoothing_factor penalty_alpha no_repeat_ngram_size", 0),
    **_each("rep_pen_slope", 0, 1),
    **_each("thinking_token_budget thinking_budget_tokens reasoning_budget_tokens", -1),
    **_each("reasoning_budget max_thinking_tokens", -1),
    **_each("use_beam_search token_healing return_tokens", False),
    **_each("bypass_eos render_special", False),
    **_each("return_token_ids return_tokens_as_token_ids return_hidden_states", False),
    **_each("post_sampling_probs grammar_lazy grammar_retain_state", False),
    **_each("skip_special_tokens add_bos_token trim_stop", True),
    **_each("stop_regex bad_words allowed_token_ids allowed_tokens", [], ""),
    **_each("banned_tokens banned_strings custom_token_bans logprob_token_ids", [], ""),
    **_each("logits_processors custom_logit_processor structural_tag lora lora_path", [], ""),
    **_each("memory preset", ""),
    **_each("repetition_detection vllm_xargs custom_params", {}),
    **_each("audio web_search_options moderation prompt_embeds"),
    **_each("prompt_logprobs"),
    "logit_bias_type": ("input_ids",),
    "modalities": (["text"],),
    "verbosity": ("medium",),
}
#: Each of our fields, with the value that leaves it to the next name, and its other names.
_SPELLINGS: dict[str, tuple[Any, tuple[str, ...]]] = {
    "n_predict": (None, ("max_new_tokens", "num_predict", "max_length")),
    "min_tokens": (0, ("min_new_tokens", "min_length")),
    "ignore_eos": (False, ("ban_eos_token",)),
    "seed": (-1, ("sampler_seed", "sampling_seed")),
    "stop": ([], ("stop_sequence", "stopping_strings")),
    "repetition_penalty": (1, ("repeat_penalty", "rep_pen")),
    "penalty_range": (None, ("repetition_penalty_range", "repetition_range", "rep_pen_range")),
    "n": (None, ("n_cmpl",)),
    "include_stop_str_in_output": (False, ("no_stop_trim",)),
    "typical_p": (1, ("typical", "typ_p")),
    "top_n_sigma": (0, ("nsigma", "top_nsigma")),
    "mirostat": (0, ("mirostat_mode",)),
    "dynatemp_exponent": (1, ("temp_exponent",)),
}
_TEMPERATURE_SWITCHES = ("dynamic_temperature", "dynatemp", "dynatemp_mode")


def in_our_spelling(body: Json) -> dict[str, str]:
    """Give `body` our fields for those of other servers. Returns the names that they came under."""
    if isinstance(options := body.get("options"), dict):  # Ollama's.
        body.update({name: value for name, value in options.items() if body.get(name) is None})
    for name in sorted(body.keys() & _UNSUPPORTED.keys()):
        if body[name] is not None and body[name] not in _UNSUPPORTED[name]:
            raise unsupported(name, name)
    _read_temperature_range(body)
    given_as = {}
    for ours, (neutral, others) in _SPELLINGS.items():
        for other in others:
            if body.get(other) is not None and body.get(ours) in (None, neutral):
                body[ours], given_as[ours] = body[other], other
            elif ours == "stop" and body.get(other) and body[other] != body[ours]:
                body[ours] = [*_as_list(body[ours]), *_as_list(body[other])]
    if body.get("do_sample") is False:
        body["temperature"] = body["dynatemp_range"] = 0
    if body.get("dry_range") is not None and not body.get("dry_penalty_last_n"):  # TabbyAPI's.
        body["dry_penalty_last_n"], given_as["dry_penalty_last_n"] = (
            body["dry_range"] or -1,
            "dry_range",
        )
    if isinstance(breakers := body.get("dry_sequence_breakers"), str):
        # text-generation-webui takes the list as JSON text, with or without its brackets.
        with contextlib.suppress(ValueError):
            listed = breakers if breakers.startswith("[") else f"[{breakers}]"
            body["dry_sequence_breakers"] = jsonio.loads(listed.encode())
    return given_as


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _read_temperature_range(body: Json) -> None:
    """TabbyAPI varies the temperature when it is given a range. Others have a switch for that."""
    switches = [body[name] for name in _TEMPERATURE_SWITCHES if body.get(name) is not None]
    if (switches and not any(switches)) or body.get("dynatemp_range"):
        return
    for lowest, highest in (("min_temp", "max_temp"), ("dynatemp_low", "dynatemp_high")):
        low, high = 1 if body.get(lowest) is None else body[lowest], body.get(highest)
        if high and high != low:
            if {type(low), type(high)} - {int, float} or not 0 <= low < high <= 1000:
                message = f"{lowest} and {highest} must be numbers from 0 to 1000, in that order"
                raise Reject(message, param=highest)
            body["temperature"], body["dynatemp_range"] = (high + low) / 2, (high - low) / 2


def unsupported(param: str, what: str) -> Reject:
    message = f"The embedded engine does not support {what}."
    return Reject(message, param=param, code="unsupported_parameter")
