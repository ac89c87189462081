"""OpenAI's completions: chat's replies and chunks, with `text` in place of a message."""

from tokenweir.apis.base import Api, Json, Split
from tokenweir.apis.chat import Chat


class Completions(Chat):
    endpoint = "completions"
    paths = ("/completions",)
    signs_of_nulls = dict.fromkeys(("vllm-legacy", "sglang", "dynamo"), b"")
    newer_limit_field = None
    turns_field = ""
    as_chat = Api.as_chat
    add_to_reply = Api.add_to_reply

    def _saying(self, id: str, text: str) -> tuple[Json, Json]:
        return {"id": f"cmpl-{id}", "object": "text_completion"}, {"text": text}

    def _pieces(self, choice: Json, split: Split) -> list[Json]:
        pieces = list(split(choice.get("text") or "")) or [""]
        return [{"text": piece} for piece in (*pieces, "")]

    def sample_request(self, prompt: str) -> Json:
        return {"prompt": prompt}
