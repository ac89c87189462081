"""A request to count a prompt's tokens, in Messages or Responses, as one in chat."""

from typing import Any, ClassVar

from tokenweir.apis.translate.base import ChatServer, Json, Translator
from tokenweir.apis.translate.messages import MessagesTranslator
from tokenweir.apis.translate.responses import ResponsesTranslator
from tokenweir.util.errors import Failure


class _CountTranslator(Translator):
    #: What would translate this prompt if it were sent to be answered.
    for_answers: type[Translator]
    envelope: ClassVar[Json]

    def __init__(self, body: Json, id: str) -> None:
        super().__init__(body, id)
        self._inner = self.for_answers(body | {"stream": False}, id)

    def request(self, server: ChatServer, is_lenient: bool = False) -> Json:
        return self._inner.request(server, is_lenient)

    def reply(self, chat_reply: Json) -> Json:
        if type(count := chat_reply.get("input_tokens")) is not int:
            raise Failure("The reply holds no count of tokens.", 502, code="backend_error")
        return self.envelope | {"input_tokens": count}

    def error(self, status: int, chat_error: Any) -> tuple[int, bytes, str]:
        return self._inner.error(status, chat_error)


class MessagesCountTranslator(_CountTranslator):
    for_answers = MessagesTranslator
    envelope: ClassVar[Json] = {}


class ResponsesCountTranslator(_CountTranslator):
    for_answers = ResponsesTranslator
    envelope: ClassVar[Json] = {"object": "response.input_tokens"}
