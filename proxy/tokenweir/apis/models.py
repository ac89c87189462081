"""The list of models."""

from tokenweir.apis.base import Json
from tokenweir.apis.other import Auxiliary


class Models(Auxiliary):
    endpoint = "models"
    lists_models = True
    takes_json = False

    def sample_reply(self, request: Json, backend: str) -> Json:
        model = {"id": backend, "object": "model", "created": 0, "owned_by": "mock"}
        return model if self.path.startswith("/v1/models/") else {"object": "list", "data": [model]}
