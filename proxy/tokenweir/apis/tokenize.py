"""Counting tokens, and turning text into tokens and back."""

from tokenweir.apis.base import Api, Json
from tokenweir.apis.chat import Chat
from tokenweir.apis.messages import Messages
from tokenweir.apis.other import Auxiliary
from tokenweir.apis.responses import Responses


class Tokenize(Auxiliary):
    endpoint = "tokenize"
    paths = (
        *("/tokenize", "/detokenize", "/apply-template", "/messages/count_tokens"),
        *("/chat/completions/input_tokens", "/responses/input_tokens"),
    )

    def api_of_prompt(self, request: Json) -> Api:
        if self.path.endswith("/messages/count_tokens"):
            return Messages(self.path)
        if self.path.endswith("/responses/input_tokens"):
            return Responses(self.path)
        return Chat(self.path) if "messages" in request else self
