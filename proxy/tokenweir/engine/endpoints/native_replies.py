"""The JSON of replies on llama.cpp's own /completion and /infill, whole or as chunks."""

from collections.abc import Iterable, Sequence

from tokenweir.engine.endpoints.choice import Part, Scored
from tokenweir.engine.endpoints.generation import Order
from tokenweir.engine.endpoints.replies import Json, by_choice, logprob_entry
from tokenweir.engine.llama.vocabulary import Vocabulary


class NativeShape:
    def __init__(self, vocabulary: Vocabulary, model_id: str, order: Order) -> None:
        self._vocabulary = vocabulary
        self._model_id = model_id
        self._order = order

    def chunks(self, part: Part) -> list[Json]:
        chunks = [self._said([part]) | {"stop": False}] if part.deltas or part.scored else []
        if part.finish_reason:
            chunks.append({"index": part.choice, "content": ""} | self._ending(part))
        return chunks

    def whole(self, parts: Iterable[Part]) -> Json | list[Json]:
        replies = [self._said(own) | self._ending(own[-1]) for own in by_choice(parts)]
        return replies[0] if len(replies) == 1 else replies

    def _said(self, parts: list[Part]) -> Json:
        text = "".join([delta["content"] for part in parts for delta in part.deltas])
        said: Json = {"index": parts[0].choice, "content": text}
        if scored := [each for part in parts for each in part.scored]:
            said["completion_probabilities"] = self._describe(scored)
        return said

    def _describe(self, scored: Sequence[Scored]) -> list[Json]:
        def entry(token: int, logprob: float) -> Json:
            return {"id": token} | logprob_entry(self._vocabulary, token, logprob)

        return [
            entry(token, score.logprob) | {"top_logprobs": [entry(*each) for each in score.top]}
            for token, score, _ in scored
            if score
        ]

    def _ending(self, last: Part) -> Json:
        request, tally = self._order.request, last.tally
        assert tally
        word = last.stop if isinstance(last.stop, str) else ""
        timings = {
            "cache_n": tally.cached,
            **_timing("prompt", tally.prompt - tally.cached, tally.prompt_seconds),
            **_timing("predicted", tally.generated, tally.reply_seconds),
        }
        return {
            "stop": True,
            "model": self._model_id,
            "stop_type": "limit" if last.finish_reason == "length" else "word" if word else "eos",
            "stopping_word": word,
            "truncated": self._order.prompts[last.choice // (request.n or 1)].is_cut,
            "tokens_evaluated": tally.prompt,
            "tokens_predicted": tally.generated,
            "tokens_cached": tally.prompt + max(0, tally.generated - 1),
            "timings": timings,
        }


def _timing(name: str, tokens: int, seconds: float) -> Json:
    return {
        f"{name}_n": tokens,
        f"{name}_ms": 1000 * seconds,
        f"{name}_per_token_ms": 1000 * seconds / tokens if tokens else 0.0,
        f"{name}_per_second": tokens / seconds if seconds else 0.0,
    }
