"""Compare what a server says directly with what it says through the proxy."""

import json
import re

ASKING = {"nvext": {"annotations": ["llm_metrics"]}}
_VARIES = rb'"(\w*id|created\w*|completed_at|\w+_ms|\w+_per_second)": ?("[^"]*"|[-+.\de]+)'
_HOP = {"date", "content-length", "transfer-encoding", "connection", "keep-alive", "server"}


def timeless(result):
    """The status, headers and bytes of a reply, with its ids and times blanked."""
    skipped = _HOP | {"x-accel-buffering", "x-request-id"}
    headers = {k.lower(): v for k, v in result.headers.items() if k.lower() not in skipped}
    return result.status, headers, re.sub(_VARIES, rb'"\1":0', result.body)


def frames(result):
    body = timeless(result)[2]
    return [json.loads(line[6:]) for line in body.splitlines() if line.startswith(b"data: {")]


def trimmed(chunks):
    """What trim_empty documents for the usual stream: the opener goes, and its role moves on."""
    opener, first, *rest = chunks
    delta = opener.get("choices", [{}])[0].get("delta", {})
    if "role" not in delta or delta.get("content"):
        return chunks
    if first["choices"][0].get("logprobs"):
        return chunks  # openai-python would count those of a first chunk twice.
    first["choices"][0]["delta"]["role"] = delta["role"]
    return [first, *rest]
