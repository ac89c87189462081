"""The rerank endpoint, in the shapes of Jina, Cohere, vLLM, llama-server and TEI."""

import asyncio
import functools
import logging
import os
import re
from array import array
from typing import Annotated

import msgspec
import numpy as np
from aiohttp import web
from llama_cpp import llama_cpp
from msgspec import Meta
from numpy.typing import NDArray

from tokenweir.engine.endpoints.pooling import Order, Pooler
from tokenweir.engine.endpoints.prompts import MOST_PROMPTS, Cut, Prompt, PromptReader
from tokenweir.engine.endpoints.replies import Json, json_response
from tokenweir.engine.endpoints.request import Truncating, read_request
from tokenweir.engine.llama.model import Model
from tokenweir.engine.llama.vocabulary import Vocabulary
from tokenweir.engine.weights import reranker_keys
from tokenweir.util.errors import Reject

log = logging.getLogger("tokenweir")
_QUERY, _DOCUMENT = "{query}", "{document}"


class _Text(msgspec.Struct):
    text: str
    image: None = None


_Texts = Annotated[list[str | _Text], Meta(max_length=MOST_PROMPTS)]


class _RerankRequest(Truncating):
    query: str | _Text | None = None
    documents: _Texts | None = None
    #: 0 is all.
    top_n: Annotated[int, Meta(ge=0)] | None = None
    top_k: Annotated[int, Meta(ge=0)] | None = None
    return_documents: bool | None = None
    max_tokens_per_doc: Annotated[int, Meta(ge=0)] | None = None
    use_activation: bool | None = None
    # Text Embeddings Inference's.
    texts: _Texts | None = None
    return_text: bool | None = None
    raw_scores: bool | None = None


class Reranker(Pooler):
    ability = "reranks documents"

    def __init__(self, model: Model, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__(model, loop)
        self.description = f"context {self.layout.context}, reranking"
        self.endpoints["rerank"] = self._prepare
        self._pairs = _Pairs(model, self._inputs)
        self._has_sigmoid = model.metadata(reranker_keys.HAS_SIGMOID) == "true"

    def _prepare(self, body: Json) -> Order:
        request = read_request(body, "rerank", _RerankRequest)
        param = "documents" if request.texts is None else "texts"
        given = request.documents if request.texts is None else request.texts
        if request.query is None or given is None:
            missing = param if given is None else "query"
            raise Reject(f"{missing} is required", param=missing)
        query, *documents = (e if isinstance(e, str) else e.text for e in (request.query, *given))
        cut = request.cut(self.layout.context)
        pairs = self._pairs.read(query, documents, param, cut, request.max_tokens_per_doc)
        return Order(pairs, 1, functools.partial(self._reply, request, documents))

    def _reply(
        self,
        request: _RerankRequest,
        documents: list[str],
        vectors: NDArray[np.float32],
        tokens: int,
    ) -> web.Response:
        logits = vectors[:, 0].astype(np.float64)
        is_raw = request.raw_scores or request.use_activation is False or not self._has_sigmoid
        scores = (logits if is_raw else np.exp(-np.logaddexp(0, -logits))).tolist()
        best = np.argsort(-logits, kind="stable")[: request.top_n or request.top_k or None].tolist()
        if request.texts is not None:
            ranks = [
                {"index": at, "score": scores[at]}
                | ({"text": documents[at]} if request.return_text else {})
                for at in best
            ]
            return json_response(ranks, headers={"X-Compute-Tokens": str(tokens)})
        results = [
            {"index": at, "relevance_score": scores[at]}
            | ({} if request.return_documents is False else {"document": {"text": documents[at]}})
            for at in best
        ]
        named = {"id": f"rerank-{os.urandom(12).hex()}", "results": results}
        return json_response(named | self._envelope(tokens))


class _Pairs:
    """A query and a document as one input."""

    def __init__(self, model: Model, inputs: PromptReader) -> None:
        self._vocabulary = vocabulary = model.vocabulary
        self._inputs = inputs
        self._offset = int(model.metadata(reranker_keys.DOCUMENT_OFFSET) or 0)
        if int(model.metadata("tokenizer.ggml.token_type_count") or 1) > 1 and not self._offset:
            log.warning(
                "llama.cpp cannot tell this reranker which tokens are the document's, so its "
                "scores differ from the original's; name its safetensors repository instead"
            )
        template = model.metadata("tokenizer.chat_template.rerank")
        self._template = re.split(r"(\{query\}|\{document\})", template) if template else []
        #: The tokens around the two texts, and the places of those.
        self._layout: list[str | list[int]] = [
            part if part in (_QUERY, _DOCUMENT) else vocabulary.encode(part)
            for part in self._template
        ] or _usual_layout(vocabulary)
        self._overhead = sum(len(part) for part in self._layout if isinstance(part, list))

    def read(
        self,
        query: str,
        documents: list[str],
        param: str,
        cut: Cut | None,
        most_of_document: int | None,
    ) -> list[Prompt]:
        inputs = self._inputs
        if cut is None and most_of_document:
            cut = Cut(inputs.context)
        room = cut.room_beside(self._overhead) if cut else 0
        whole_query = (
            inputs.part(query, room, cut.from_end) if cut else inputs.plain(query, "query")
        )
        pairs = []
        for at, text in enumerate(documents):
            if cut:
                document = inputs.part(text, min(room, most_of_document or room), cut.from_end)
                # The longer of the two is cut first, as the model's own tokenizer would.
                asked = cut.of(whole_query, max(room // 2, room - len(document)))
                document = cut.of(document, room - len(asked))
            else:
                asked, document = whole_query, inputs.plain(text, param)
            tokens = self._joined(asked, document)
            is_whole = not cut or (len(tokens) < cut.size and len(document) != most_of_document)
            if self._template and is_whole:
                tokens = self._filled_in(query, text) or tokens
            inputs.check_fits(len(tokens), param, f"query with {param}[{at}]")
            pairs.append(Prompt(array("i", tokens), None))
        return pairs

    def _joined(self, query: list[int], document: list[int]) -> list[int]:
        tokens: list[int] = []
        offset = 0
        for part in self._layout:
            offset = self._offset if part == _DOCUMENT else offset
            added = part if isinstance(part, list) else query if part == _QUERY else document
            tokens += [token + offset for token in added] if offset else added
        return tokens

    def _filled_in(self, query: str, document: str) -> list[int] | None:
        """As one text, since a word's token takes in the space that the template has before it."""
        vocabulary = self._vocabulary
        texts = {_QUERY: vocabulary.defuse(query), _DOCUMENT: vocabulary.defuse(document)}
        tokens = vocabulary.tokenize("".join([texts.get(part, part) for part in self._template]))
        return tokens if len(tokens) <= self._inputs.context else None


def _usual_layout(vocabulary: Vocabulary) -> list[str | list[int]]:
    handle, between = vocabulary.handle, vocabulary.closing
    # RoBERTa's kind has two tokens between the texts, and BERT's only the one that ends each.
    is_bert = llama_cpp.llama_vocab_type(handle) == llama_cpp.LLAMA_VOCAB_TYPE_WPM
    if llama_cpp.llama_vocab_get_add_sep(handle) and not is_bert:
        between = [*between, llama_cpp.llama_vocab_sep(handle)]
    return [vocabulary.opening, _QUERY, between, _DOCUMENT, vocabulary.closing]
