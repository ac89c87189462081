"""The blocks of a chat reply as output items, and the response object that holds them."""

import collections
import time
from typing import Any

from tokenweir.apis.translate.base import Json
from tokenweir.apis.translate.chat_blocks import Block, pack_state
from tokenweir.apis.translate.responses.builtin_tools import BUILTINS, call_members
from tokenweir.apis.translate.responses.custom_input import whole_input
from tokenweir.apis.translate.responses.own_items import HISTORY, item_id, new_response_id
from tokenweir.apis.translate.responses.request import is_included
from tokenweir.apis.translate.responses.tools import Tools
from tokenweir.apis.usage import Counts

# The request's members that a response repeats, with their defaults.
_REPEATED: Json = {
    **dict.fromkeys(("instructions", "max_output_tokens", "max_tool_calls", "prompt_cache_key")),
    **dict.fromkeys(("safety_identifier", "user")),
    "metadata": {},
    "parallel_tool_calls": True,
    "reasoning": {"effort": None, "summary": None},
    "store": True,
    "temperature": 1.0,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "top_logprobs": 0,
    "top_p": 1.0,
}


class Output:
    def __init__(self, body: Json) -> None:
        self.id = new_response_id()
        self.tools = Tools()
        #: Of text blocks.
        self.logprobs: dict[Block, list[Json]] = collections.defaultdict(list)
        self.annotations: dict[Block, list[Json]] = collections.defaultdict(list)
        self._body = body
        self._created_at = int(time.time())
        asked = body["reasoning"] if type(body.get("reasoning")) is dict else {}
        #: Clients that ask for a summary show only that, so they get the reasoning there.
        self.is_summary = (
            asked.get("summary") or asked.get("generate_summary") or "none"
        ) != "none"
        self._packs_reasoning = is_included(body, "reasoning.encrypted_content")

    def kind_of(self, block: Block) -> str:
        """As the block's, but for a call the kind of its tool."""
        return self.tools.kinds.get(block.name, "function") if block.kind == "call" else block.kind

    def item(self, block: Block, is_new: bool = False) -> Json:
        """If `is_new`, as it is before any of its text."""
        if block.kind == "call":
            item = self._call(block, is_new)
        elif block.kind == "reasoning":
            item = self._reasoning(block, is_new)
        else:
            content = [] if is_new else [self.part(block)]
            item = {"type": "message", "role": "assistant", "content": content}
        is_whole = block.is_closed and not block.is_cut
        status = "in_progress" if is_new else "completed" if is_whole else "incomplete"
        return {"id": item_id(self.id, item["type"], block.index), **item, "status": status}

    def part(self, block: Block, is_new: bool = False) -> Json:
        text = "" if is_new else block.text
        if block.kind == "refusal":
            return {"type": "refusal", "refusal": text}
        if block.kind == "reasoning":
            return {"type": "summary_text" if self.is_summary else "reasoning_text", "text": text}
        return {
            "type": "output_text",
            "text": text,
            "annotations": [] if is_new else self.annotations[block],
            "logprobs": [] if is_new else self.logprobs[block],
        }

    def compaction(self, summary: str) -> Json:
        id, packed = item_id(self.id, "compaction", 0), pack_state({"summary": summary})
        return {"id": id, "type": "compaction", "encrypted_content": packed}

    def response(self, status: str, model: str | None, items: list[Json]) -> Json:
        body = self._body
        history = body[HISTORY] if type(body.get(HISTORY)) is dict else {}
        return {
            "id": self.id,
            "object": "response",
            "created_at": self._created_at,
            "completed_at": int(time.time()) if status == "completed" else None,
            "status": status,
            "error": None,
            "incomplete_details": None,
            "model": body.get("model") or model or "",
            "output": items,
            "usage": None,
            "previous_response_id": history.get("id"),
            "background": False,
            "service_tier": "default",
            "truncation": "disabled",
            **{k: usual if body.get(k) is None else body[k] for k, usual in _REPEATED.items()},
        }

    def _reasoning(self, block: Block, is_new: bool) -> Json:
        item: Json = {"type": "reasoning", "summary": [], "content": []}
        if is_new:
            return item
        if block.pieces:
            item["summary" if self.is_summary else "content"] = [self.part(block)]
        if self._packs_reasoning:
            item["encrypted_content"] = pack_state(block.state | {"text": block.text})
        elif block.state:
            item["encrypted_content"] = pack_state(block.state)
        return item

    def _call(self, block: Block, is_new: bool) -> Json:
        kind, text = self.kind_of(block), "" if is_new else block.text
        if kind in BUILTINS and not block.is_cut and (members := call_members(kind, block.text)):
            return {"type": f"{kind}_call", "call_id": block.id, **members}
        name, namespace = self.tools.names.restore(block.name)
        item = {"call_id": block.id, "name": name} | ({"namespace": namespace} if namespace else {})
        if kind == "custom":
            is_cut = block.is_cut or not block.is_closed
            return {"type": "custom_tool_call", **item, "input": whole_input(text, is_cut)}
        # So is a call that does not fit its built-in tool, which the client then reports.
        arguments = text if text or is_new or block.is_cut else "{}"
        return {"type": "function_call", **item, "arguments": arguments}


def usage(counts: Counts, reasoning_tokens: int | None) -> Json | None:
    if counts.input is None and counts.output is None:
        return None
    prompt, output = counts.input or 0, counts.output or 0
    return {
        "input_tokens": prompt,
        "input_tokens_details": {"cached_tokens": counts.cached or 0, "cache_write_tokens": 0},
        "output_tokens": output,
        "output_tokens_details": {"reasoning_tokens": reasoning_tokens or 0},
        "total_tokens": prompt + output,
    }


def read_logprobs(entries: Any, has_alternatives: bool = True) -> list[Json]:
    """Chat's have the same members, but may lack some."""
    read = []
    for entry in entries if type(entries) is list else ():
        if type(entry) is dict and type(token := entry.get("token")) is str:
            data = entry.get("bytes") or list(token.encode(errors="replace"))
            read.append({"token": token, "logprob": entry.get("logprob"), "bytes": data})
            if has_alternatives:
                read[-1]["top_logprobs"] = read_logprobs(entry.get("top_logprobs"), False)
    return read


def read_citations(annotations: Any) -> list[Json]:
    return [
        {"type": "url_citation", "title": "", "start_index": 0, "end_index": 0, **citation}
        for each in (annotations if type(annotations) is list else ())
        if type(each) is dict and type(citation := each.get("url_citation")) is dict
    ]
