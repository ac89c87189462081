"""Reranking, as Cohere and Jina have it."""

from tokenweir.apis.base import Api, Json


class Rerank(Api):
    endpoint = "rerank"
    paths = ("/rerank", "/reranking")

    def sample_request(self, prompt: str) -> Json:
        return {"query": prompt, "documents": [prompt]}
