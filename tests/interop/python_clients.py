"""Calls the URL with LangChain and the anthropic SDK, and prints what each made of the answer."""

import json
import sys

from anthropic import Anthropic
from langchain_openai import ChatOpenAI

given = json.loads(sys.argv[1])
url, question, tool = given["url"], given["question"], given["tool"]


def joined(chunks):
    first, *rest = chunks
    return sum(rest, first)


chat = ChatOpenAI(model="m", base_url=url, api_key="none", temperature=0, stream_usage=True)
streamed = joined(chat.stream(question, max_tokens=40))
assert streamed.usage_metadata["output_tokens"] > 0
called = joined(chat.bind_tools([tool], tool_choice="required").stream(question, max_tokens=200))

messages = Anthropic(base_url=url.removesuffix("/v1"), api_key="none", max_retries=0).messages
asking = {"model": "m", "messages": [{"role": "user", "content": question}]}
greedy = {**asking, "max_tokens": 40, "extra_body": {"temperature": 0}}
with messages.stream(**greedy) as stream:
    from_events = stream.get_final_text()
only_text = {"temperature": 0, "response_fields": ["content/text"]}
with messages.stream(**greedy | {"extra_body": only_text}) as stream:
    assert "Paris" in stream.get_final_text()
assert messages.count_tokens(**asking).input_tokens > 0

texts = [chat.invoke(question, max_tokens=40).text, streamed.text, from_events]
texts.append(messages.create(**greedy).content[0].text)
print(json.dumps({"texts": texts, "calls": [called.tool_calls[0]["args"]]}))
