"""From the findings to the lines of config, and the server's flags, that would help."""

from typing import Any

from tokenweir.config.model import UpstreamOptions
from tokenweir.debug.probe.api_checks import SHAPES, TRANSLATED
from tokenweir.debug.probe.subject import Finding, Subject

#: A backend key's value, and the reason for it.
Settings = dict[str, tuple[Any, str]]
# By kind of server, check and verdict.
_FLAGS = {
    ("vllm", "tools", "no"): "--enable-auto-tool-choice and its model's --tool-call-parser",
    ("vllm", "reasoning field", "no"): "its model's --reasoning-parser",
    ("vllm", "prefix cache", "no"): "--enable-prefix-caching",
    # vLLM and SGLang may leave out a count of 0, so no count can also mean that the cache is off.
    ("vllm", "prefix cache", "could not tell"): (
        "--enable-prompt-tokens-details and --enable-prefix-caching"
    ),
    ("sglang", "tools", "no"): "its model's --tool-call-parser",
    ("sglang", "reasoning field", "no"): "its model's --reasoning-parser",
    ("sglang", "prefix cache", "could not tell"): (
        "--enable-cache-report, and without --disable-radix-cache"
    ),
    ("llamacpp", "tools", "no"): "--jinja, and a --chat-template-file that has tools",
    ("llamacpp", "reasoning field", "no"): "--reasoning-format deepseek",
}


def settings_for(
    options: UpstreamOptions, subject: Subject, findings: dict[str, Finding], listed: list[str]
) -> Settings:
    works = {name for name, finding in findings.items() if finding.verdict == "yes"}
    settings: Settings = {}
    spoken = SHAPES.keys() if options.apis is None else options.apis
    failing = subject.broken_apis | {name for name in options.apis or () if _is_no(findings, name)}
    if "chat" in works and (poor := [n for n in TRANSLATED if n in failing and n in spoken]):
        sound = [name for name in ("chat", *TRANSLATED) if name in works]
        settings["apis"] = sound, f"its own {' and '.join(poor)} failed, so translate to chat"
    # `generic` and `openai` are also choices about how a server is to be treated.
    kinds = options.dialect, subject.dialect or "generic"
    if len(set(kinds)) > 1 and not {"auto", "generic", "openai", "vllm-any"} & set(kinds):
        settings["dialect"] = "auto", f"the server is {subject.dialect}, not {options.dialect}"
    if works and not listed and subject.model != subject.replica.backend_name:
        settings["models"] = [subject.model], "it lists none"
    if len(options.url) > 1 and "prefix cache" in works and options.balance != "prefix":
        settings["balance"] = "prefix", "keeps each conversation where its cache is"
    if subject.slots and len(options.url) == 1 and not options.max_concurrent:
        settings["max_concurrent"] = subject.slots, "its slots; beyond them, clients take turns"
    return settings


def _is_no(findings: dict[str, Finding], name: str) -> bool:
    return name in findings and findings[name].verdict == "no"


def flags_for(subject: Subject, findings: dict[str, Finding]) -> list[str]:
    if findings["chat"].verdict != "yes":
        return []
    kind = (subject.dialect or "").partition("-")[0]
    return [
        f"{name}: start the server with {flag}"
        for name, finding in findings.items()
        if (flag := _FLAGS.get((kind, name, finding.verdict)))
    ]
