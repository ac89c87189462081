"""The embeddings endpoint, and llama.cpp's own form of it."""

import asyncio
import base64
import functools

import msgspec
import numpy as np
from aiohttp import web
from numpy.typing import NDArray

from tokenweir.engine.endpoints.pooling import Order, Pooler
from tokenweir.engine.endpoints.replies import Json, json_response
from tokenweir.engine.endpoints.request import EmbeddingsRequest, read_request
from tokenweir.engine.llama.model import Model
from tokenweir.util import jsonio
from tokenweir.util.errors import Reject


class Embedder(Pooler):
    ability = "makes embeddings"

    def __init__(self, model: Model, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__(model, loop)
        self._width = model.width
        self.description = f"context {self.layout.context}, embeddings of {self._width}"
        self.endpoints["embeddings"] = self._prepare

    def _prepare(self, body: Json) -> Order:
        request = read_request(body, "embeddings", EmbeddingsRequest)
        if (request.dimensions or 0) > self._width:
            message = f"dimensions must be at most {self._width} for this model"
            raise Reject(message, param="dimensions")
        param = "content" if "content" in body and "input" not in body else "input"
        inputs = self._inputs.read(body.get(param), param, cut=request.cut(self.layout.context))
        reply = functools.partial(self._reply, request, param == "content")
        return Order(inputs, request.dimensions or self._width, reply)

    def _reply(
        self, request: EmbeddingsRequest, is_native: bool, vectors: NDArray[np.float32], tokens: int
    ) -> web.Response:
        lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
        vectors = vectors / np.maximum(lengths, 1e-12)
        if request.encoding_format == "base64":
            encoded: list[object] = [
                base64.b64encode(each.astype("<f4").tobytes()).decode() for each in vectors
            ]
        else:
            # A float32 has no more digits than this, but would be printed with twice as many.
            rounded = vectors.astype(np.float64).round(9)
            # One at a time, since the GIL is held throughout a call.
            encoded = [msgspec.Raw(jsonio.dumps(each.tolist())) for each in rounded]
        if is_native:
            rows = [{"index": index, "embedding": [each]} for index, each in enumerate(encoded)]
            return json_response(rows, headers={"X-Compute-Tokens": str(tokens)})
        data = [
            {"object": "embedding", "index": index, "embedding": vector}
            for index, vector in enumerate(encoded)
        ]
        return json_response({"data": data} | self._envelope(tokens))
