"""Put a chat request together from a Messages request."""

from collections.abc import Callable
from typing import Any

from tokenweir.apis.translate.base import ChatServer, Json
from tokenweir.apis.translate.chat_request import ToolNames, extension_fields
from tokenweir.apis.translate.messages import settings
from tokenweir.apis.translate.messages.history import History
from tokenweir.apis.translate.messages.reading import Mistake, each, unsupported
from tokenweir.apis.translate.messages.tools import Tools
from tokenweir.util.errors import Reject

# The others would end the assistant's message and begin a new one.
_CAN_CONTINUE = (*settings.VLLM, "sglang", "llamacpp", "dynamo", "tokenweir")


class ChatRequest:
    """`json` is the request. The other attributes are needed to translate its reply."""

    def __init__(self, body: Json, server: ChatServer, is_lenient: bool) -> None:
        self.json: Json = {}
        self.names = ToolNames()
        #: The start of the answer, which the client wrote and the model continues.
        self.prefill = ""
        self.dialect = dialect = server.dialect
        self._is_lenient = is_lenient
        tools = Tools(self.names)
        history = History(body, server, tools, is_lenient)
        self.call_ids = history.call_ids

        self._add(settings.refuse_unsupported, body)
        self._add(settings.model, body)
        if body.get("tools") is not None:
            self._add(each, body["tools"], "tools", tools.add, is_lenient)
        self._add(history.read_system)
        self._add(history.read_messages)
        self.json["messages"] = history.finish()
        self._add(self._ending, self.json["messages"])
        if tools.offered:
            self.json["tools"] = list(tools.offered.values())
        self._add(tools.choice, body)
        self._add(settings.limit, body, dialect)
        self._add(settings.sampling, body)
        self._add(settings.stops, body)
        self._add(settings.answer_format, body)
        self._add(settings.user, body)
        self._add(settings.stream, body)
        self._add(extension_fields, body)
        self._add(settings.reasoning, body, dialect, history.effort, bool(self.prefill))

    def _add(self, read: Callable[..., Json | None], *arguments: Any) -> None:
        try:
            if fields := read(*arguments):
                self.json |= fields
        except Mistake as mistake:
            if not self._is_lenient:
                raise mistake.as_reject() from None
        except RecursionError:
            if not self._is_lenient:
                raise Reject("The request is nested too deeply.") from None

    def _ending(self, messages: list[Json]) -> Json:
        if messages and messages[-1]["role"] == "assistant" and not messages[-1]["content"]:
            messages.pop()
        if not messages or messages[-1]["role"] == "system":
            raise Mistake("messages", "at least one user message is required.")
        if messages[-1]["role"] != "assistant":
            return {}
        if self.dialect not in _CAN_CONTINUE:
            what = (
                "continuing an assistant message (prefill) on this server; end with a user message"
            )
            raise unsupported("messages", what)
        self.prefill = messages[-1]["content"]
        return {"continue_final_message": True, "add_generation_prompt": False}
