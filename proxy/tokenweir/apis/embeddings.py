"""OpenAI's embeddings."""

import base64
import hashlib
import math
import struct
from typing import Any

from tokenweir.apis.base import Api, Json
from tokenweir.apis.texts import prompt_texts
from tokenweir.util import jsonio


class Embeddings(Api):
    endpoint = "embeddings"
    paths = ("/embeddings",)

    def sample_reply(self, request: Json, backend: str) -> Json:
        """Unit vectors that depend on the input alone, and mean nothing."""
        inputs = request.get("input")
        if not isinstance(inputs, list) or all(isinstance(each, int) for each in inputs):
            inputs = [inputs]
        data = []
        for index, each in enumerate(inputs):
            numbers = [byte - 127.5 for byte in hashlib.sha256(jsonio.dumps(each)).digest()[:8]]
            vector: Any = [number / math.hypot(*numbers) for number in numbers]
            if request.get("encoding_format") == "base64":
                vector = base64.b64encode(struct.pack("<8f", *vector)).decode()
            data.append({"object": "embedding", "index": index, "embedding": vector})
        read = sum(len(each.value.split()) for each in prompt_texts(request, self.prompt_roles))
        usage = {"prompt_tokens": read, "total_tokens": read}
        return {"object": "list", "data": data, "model": request.get("model"), "usage": usage}
