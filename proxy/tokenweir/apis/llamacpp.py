"""llama.cpp's own completions and embeddings.

Without /v1, other servers take two of these paths for OpenAI's, and answer in that shape.
"""

from tokenweir.apis.assembly import extend
from tokenweir.apis.base import Api, Json, Split, in_one_piece
from tokenweir.apis.completions import Completions
from tokenweir.apis.content import choices_of
from tokenweir.apis.deltas import Piece, Progress, Reading, by_index, only
from tokenweir.apis.texts import texts_under
from tokenweir.apis.usage import Counts, as_count
from tokenweir.net.event import Event


class Native(Api):
    endpoint = "native"
    paths = ("/completion", "/infill")
    bare_paths = ("/completion", "/completions")
    generates = is_catch_all = True
    limit_fields = ("n_predict", "max_completion_tokens", "max_tokens")

    def _limit_that_all_read(self, given: Json) -> str | None:
        if self.path == "/completions":
            return "max_tokens"
        return None if given else "n_predict"

    @staticmethod
    def recognises(json: Json) -> bool:
        return "choices" not in json and not isinstance(json.get("type"), str)

    @classmethod
    def follow(cls, event: Json, progress: Progress) -> tuple[int, Counts | None]:
        progress.last_choice = as_count(event.get("index")) or 0
        if "stop" in event and "index" in event:
            progress.is_finished[progress.last_choice] = event["stop"] is True
        elif event.get("stop") is True:
            progress.has_ended = True
        return super().follow(event, progress)

    @classmethod
    def read_event(cls, json: Json) -> Reading:
        def carrier(text: str) -> Json:
            return {**only(json, ("index",)), "content": text, "stop": False}

        owner = by_index(json)
        texts = texts_under(json, ("content",))
        if not isinstance(json.get("content"), str):
            return Reading(wholes=texts)
        pieces = [Piece(text, owner, None, False, carrier) for text in texts]
        return Reading(pieces, ended=[owner] if json.get("stop") is True else [])

    @staticmethod
    def assemble(whole: Json, event: Json) -> None:
        if "usage" in event and "content" not in event:
            # Some servers leave `choices` out of the last chunk.
            Completions.assemble(whole, event)
        else:
            extend(whole, {"content": event.pop("content", None)})
            whole |= event

    def text_reply(self, id: str, model: str, text: str, is_cut_off: bool = False) -> Json:
        reason = "limit" if is_cut_off else "eos"
        return {"index": 0, "content": text, "model": model, "stop": True, "stop_type": reason}

    def usage(self, read: int, written: int) -> Json:
        return {"tokens_evaluated": read, "tokens_predicted": written}

    def events(self, request: Json, reply: Json, split: Split = in_one_piece) -> list[Event]:
        if choices_of(reply):
            return Completions(self.path).events(request, reply, split)
        pieces = split(reply.get("content", ""))
        frames = [{"index": 0, "content": piece, "stop": False} for piece in pieces]
        return [Event(json=each) for each in [*frames, {**reply, "content": "", "stop": True}]]

    def sample_request(self, prompt: str) -> Json:
        return {"prompt": prompt}


class NativeEmbeddings(Api):
    endpoint = "native_embeddings"
    paths = ("/embedding",)
    bare_paths = ("/embedding", "/embeddings")
