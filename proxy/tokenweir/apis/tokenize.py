"""Counting tokens, and turning text into tokens and back."""

import functools

from tokenweir.apis.base import Api, Json
from tokenweir.apis.chat import Chat
from tokenweir.apis.messages import Messages
from tokenweir.apis.other import Auxiliary
from tokenweir.apis.responses import Responses
from tokenweir.apis.translate.base import Translator

#: Where llama-server and the embedded engine count the tokens of a chat request.
COUNT_CHAT = "/v1/chat/completions/input_tokens"


class Tokenize(Auxiliary):
    endpoint = "tokenize"
    paths = (
        *("/tokenize", "/detokenize", "/apply-template", "/messages/count_tokens"),
        *("/chat/completions/input_tokens", "/responses/input_tokens"),
    )

    @functools.cached_property
    def translator(self) -> type[Translator] | None:
        from tokenweir.apis.translate import counting

        return {
            Messages.endpoint: counting.MessagesCountTranslator,
            Responses.endpoint: counting.ResponsesCountTranslator,
        }.get(self.api_of_prompt({}).endpoint)

    def without_translated_parts(self, request: Json) -> Json:
        api = self.api_of_prompt(request)
        return request if api is self else api.without_translated_parts(request)

    def api_of_prompt(self, request: Json) -> Api:
        if self.path.endswith("/messages/count_tokens"):
            return Messages(self.path)
        if self.path.endswith("/responses/input_tokens"):
            return Responses(self.path)
        return Chat(self.path) if "messages" in request else self
