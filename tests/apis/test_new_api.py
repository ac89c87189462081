"""An API is added by one file."""

import shutil
from pathlib import Path

import tokenweir

TOY = """
from tokenweir.apis.base import Api, in_one_piece
from tokenweir.apis.deltas import Piece, Reading
from tokenweir.apis.texts import texts_under
from tokenweir.net.event import Event


class Toy(Api):
    endpoint = "toy"
    paths = ("/parrot",)
    generates = True
    prompt_roles = {"say": "user"}
    limit_fields = ("most",)
    last_events = ("toy.end",)

    @staticmethod
    def recognises(json):
        return str(json.get("type")).startswith("toy.")

    @classmethod
    def read_event(cls, json):
        reading = super().read_event(json)
        for text in texts_under(json, ["content"]):
            reading.pieces.append(Piece(text, (), None, False, word))
        return reading

    def text_reply(self, id, model, text, is_cut_off=False):
        return {"content": text}

    def events(self, request, reply, split=in_one_piece):
        ending = {"type": "toy.end", "usage": reply["usage"]}
        words = map(word, split(reply["content"]))
        return [Event(json=each) for each in ({"type": "ping"}, *words, ending)]

    def error(self, error, request_headers):
        return {"error": "toy: " + error.message}


def word(text):
    return {"type": "toy.word", "content": text}
"""
PLUGIN = """
from tokenweir import Reject, Rewrite, TextPlugin, hookimpl

class Guard(TextPlugin):
    def rewrite(self, exchange):
        return Rewrite("two three", "*")

    @hookimpl
    def on_request(self, exchange):
        if "say" not in exchange.body:
            raise Reject("Say something.")
"""


async def test_one_file_adds_an_api(serve, tmp_path, monkeypatch):
    copy = shutil.copytree(Path(tokenweir.__file__).parent, tmp_path / "source" / "tokenweir")
    (copy / "apis" / "toy.py").write_text(TOY)
    monkeypatch.setenv("PYTHONPATH", str(copy.parent), prepend=":")
    (tmp_path / "guard.py").write_text(PLUGIN)
    capping = {"set_params": {"caps": {"max_tokens": 4}, "endpoints": ["toy"]}}
    run = await serve(backends={"m": {"mock": True}}, plugins=["defaults", capping, "./guard.py"])
    client, request = run.client, {"say": "one two three four five"}

    assert (await client.post("/v1/parrot", request)).json["content"] == "one * four"
    streamed = await client.post("/v1/parrot", request | {"stream": True})
    assert "".join(event.get("content", "") for event in streamed.events) == "one * four"
    assert streamed.events[-1]["usage"] == {"input_tokens": 5, "output_tokens": 4}
    assert (await client.post("/v1/parrot", {})).json == {"error": "toy: Say something."}
    assert await client.series("requests_total", endpoint="toy", status="200") == 2
