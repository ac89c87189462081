"""Other servers' sampling fields. Each is read as one of ours, or refused unless it is off.

A field that only tunes a sampler, such as `mirostat_tau` or `dry_base`, needs no entry: it does
nothing while that sampler is off.
"""

from typing import Any

from tokenweir.util.errors import Reject

Json = dict[str, Any]


def _each(names: str, *harmless: Any) -> dict[str, tuple[Any, ...]]:
    return dict.fromkeys(names.split(), harmless)


# Fields that would change the answer, with the values at which they do not. Null is always one.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    **_each("typical_p typical typ_p tfs tfs_z", 1, 0),
    **_each("length_penalty encoder_repetition_penalty guidance_scale cfg_scale num_beams", 1),
    **_each("mirostat mirostat_mode dry_multiplier xtc_probability dynatemp_range top_a skew", 0),
    **_each("epsilon_cutoff eta_cutoff smoothing_factor penalty_alpha no_repeat_ngram_size", 0),
    **_each("repetition_decay n_probs n_indent", 0),
    **_each("top_n_sigma nsigma top_nsigma adaptive_target t_max_predict_ms", 0, -1),
    **_each("min_keep rep_pen_slope", 0, 1),
    **_each("thinking_token_budget thinking_budget_tokens reasoning_budget_tokens", -1),
    **_each("reasoning_budget max_thinking_tokens", -1),
    **_each("use_beam_search dynamic_temperature dynatemp dynatemp_mode token_healing", False),
    **_each("include_stop_str_in_output no_stop_trim bypass_eos render_special", False),
    **_each("return_token_ids return_tokens_as_token_ids return_hidden_states", False),
    **_each("post_sampling_probs grammar_lazy grammar_retain_state", False),
    **_each("skip_special_tokens add_bos_token trim_stop", True),
    **_each("stop_token_ids stop_regex bad_words allowed_token_ids allowed_tokens", [], ""),
    **_each("banned_tokens banned_strings custom_token_bans logprob_token_ids", [], ""),
    **_each("logits_processors custom_logit_processor structural_tag lora lora_path", [], ""),
    **_each("suffix memory preset", ""),
    **_each("repetition_detection vllm_xargs custom_params", {}),
    **_each("audio web_search_options moderation prompt_embeds"),
    **_each("prompt_logprobs truncate_prompt_tokens"),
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
}
_ORDERS = ("samplers", "sampler_priority", "sampler_order")
_FILTERS = ["top_k", "top_p", "min_p"]
# Our samplers, as those lists name them: KoboldCpp by number, and llama.cpp also by letter.
_STAGES: dict[object, list[str]] = {
    **{name: [name] for name in (*_FILTERS, "temperature", "penalties")},
    **{name: ["penalties"] for name in (6, "e", "repetition_penalty")},
    **{name: ["temperature"] for name in (5, "t", "temp")},
    0: ["top_k"],
    2: ["top_p", "min_p"],
    "top_p_top_k": ["top_k", "top_p"],
    "k": ["top_k"],
    "p": ["top_p"],
    "m": ["min_p"],
}
_PENALTIES = {"repetition_penalty": 1, "frequency_penalty": 0, "presence_penalty": 0}


def in_our_spelling(body: Json) -> dict[str, str]:
    """Give `body` our fields for those of other servers. Returns the names that they came under."""
    if isinstance(options := body.get("options"), dict):  # Ollama's.
        body.update({name: value for name, value in options.items() if body.get(name) is None})
    for name in sorted(body.keys() & _UNSUPPORTED.keys()):
        if body[name] is not None and body[name] not in _UNSUPPORTED[name]:
            raise unsupported(name, name)
    _refuse_temperature_range(body)
    given_as = {}
    for ours, (neutral, others) in _SPELLINGS.items():
        for other in others:
            if body.get(other) is not None and body.get(ours) in (None, neutral):
                body[ours], given_as[ours] = body[other], other
            elif ours == "stop" and body.get(other) and body[other] != body[ours]:
                body[ours] = [*_as_list(body[ours]), *_as_list(body[other])]
    if body.get("do_sample") is False:
        body["temperature"] = 0
    for name in _ORDERS:
        if body.get(name):
            body["temperature_last"] = _has_temperature_last(body, name)
    return given_as


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _refuse_temperature_range(body: Json) -> None:
    """TabbyAPI varies the temperature when it is given a range. Others have a switch for that."""
    for low, high in (("min_temp", "max_temp"), ("dynatemp_low", "dynatemp_high")):
        if body.get(high) and body[high] != body.get(low, 1) and "dynamic_temperature" not in body:
            raise unsupported(high, f"a {high} other than {low}")


def _has_temperature_last(body: Json, name: str) -> bool:
    given = body[name]
    if isinstance(given, str):
        given = list(given) if given.isalpha() else given.replace(",", " ").split()
    named = [each for each in given if isinstance(each, str | int)] if type(given) is list else []
    order = [stage for each in named for stage in _STAGES.get(each, ())]
    has_penalties = any(body.get(each) not in (None, off) for each, off in _PENALTIES.items())
    order = [
        stage for at, stage in enumerate(order) if stage != "penalties" or (at and has_penalties)
    ]
    if order not in (["temperature", *_FILTERS], [*_FILTERS, "temperature"]):
        usual = "penalties, top_k, top_p and min_p, with temperature before top_k or last"
        raise unsupported(name, f"{name} in an order other than {usual}")
    return order[-1] == "temperature" or bool(body.get("temperature_last"))


def unsupported(param: str, what: str) -> Reject:
    message = f"The embedded engine does not support {what}."
    return Reject(message, param=param, code="unsupported_parameter")
