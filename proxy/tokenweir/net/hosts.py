"""What is known of the hosted APIs, by their URLs."""

import functools
import re

from yarl import URL

_OPENAI = re.compile(r"([a-z0-9-]+\.)*api\.openai\.com")
_AZURE = re.compile(
    r"([a-z0-9-]+\.)+"
    r"((openai|cognitiveservices|services\.ai)\.azure\.(com|us|cn)|api\.cognitive\.microsoft\.com)"
)
# Their streams have usage only if it is asked for. Most others send it anyway, and Mistral
# refuses to be asked.
_REPORT_WHEN_ASKED = re.compile(
    r"api\.anthropic\.com|generativelanguage\.googleapis\.com|([a-z0-9-]+\.)?api\.x\.ai"
    r"|api\.moonshot\.(ai|cn)|dashscope(-[a-z]+)?\.aliyuncs\.com|api\.minimax(\.io|\.chat|i\.com)"
    r"|bedrock-runtime\.[a-z0-9-]+\.amazonaws\.com"
)


def is_openai(url: str) -> bool:
    """OpenAI's own API, or Azure's copy of it. Azure has other APIs on the same hosts."""
    on_azure = is_azure(url) and URL(url).path.split("/")[1] in ("", "openai")
    return on_azure or _OPENAI.fullmatch(_host(url)) is not None


def is_azure(url: str) -> bool:
    return _AZURE.fullmatch(_host(url)) is not None


def is_anthropic(url: str) -> bool:
    return _host(url) == "api.anthropic.com"


def reports_usage_when_asked(url: str) -> bool:
    return _REPORT_WHEN_ASKED.fullmatch(_host(url)) is not None


@functools.lru_cache(maxsize=256)
def _host(url: str) -> str:
    return (URL(url).raw_host or "").rstrip(".")
