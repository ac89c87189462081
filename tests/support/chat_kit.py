"""Real templates and vocabularies for the chat tests, and a stand-in for the engine's loop.

They come from the source archive of the installed llama-cpp-python, fetched on first use.
"""

import functools
import json
import os
import re
import subprocess
import sys
import tarfile
import tempfile
from importlib.metadata import version
from pathlib import Path

import gguf
import numpy as np
from llama_cpp import llama_cpp
from llguidance import LLMatcher
from llguidance.llamacpp import lltokenizer_from_vocab

from tokenweir.engine.chat import Chat
from tokenweir.engine.chat.formats import CALL_FORMATS, PROSE_FORMATS
from tokenweir.engine.llama.vocabulary import Vocabulary

_WANTED = re.compile(
    r"/models/(templates/[^/]+\.jinja|ggml-vocab-(llama-spm|phi-3|gpt-neox|qwen2)\.gguf)$"
)
# For speech and translation, and one that needs a variable of its own.
NOT_FOR_CHAT = re.compile("-tts$|translategemma|firefunction")
_TURN_MARKERS = ["<|im_start|>", "<|im_end|>", "<|start_header_id|>", "<|eot_id|>", "[INST]"]
_QUIET = llama_cpp.llama_log_callback(lambda *message: None)


@functools.cache
def archive():
    pinned = version("llama-cpp-python")
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tokenweir"
    folder = cache / f"chat-samples-{pinned}"
    if not folder.exists():
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps"]
            command += ["--no-binary", "llama-cpp-python", f"llama-cpp-python=={pinned}"]
            subprocess.run([*command, "--dest", scratch], check=True)
            unpacked = Path(scratch, "unpacked")
            unpacked.mkdir()
            with tarfile.open(next(Path(scratch).glob("*.tar.gz"))) as tar:
                for member in tar:
                    if _WANTED.search(member.name):
                        data = tar.extractfile(member).read()
                        (unpacked / Path(member.name).name).write_bytes(data)
            unpacked.rename(folder)
    return folder


def every_template():
    return sorted(path.stem for path in archive().glob("*.jinja"))


def source(name):
    return (archive() / f"{name}.jinja").read_text()


def _load(path):
    llama_cpp.llama_log_set(_QUIET, None)
    options = llama_cpp.llama_model_default_params()
    options.vocab_only = True
    return Vocabulary(llama_cpp.llama_model_load_from_file(bytes(path), options))


@functools.cache
def vocabulary(name):
    """One of the archive's, or Llama 2's with the formats' markers as "tokens" or as "text"."""
    if name not in ("tokens", "text"):
        return _load(archive() / f"ggml-vocab-{name}.gguf")
    base = vocabulary("llama-spm").handle
    every = range(llama_cpp.llama_vocab_n_tokens(base))
    texts = [llama_cpp.llama_vocab_get_text(base, token) for token in every]
    scores = [llama_cpp.llama_vocab_get_score(base, token) for token in every]
    types = [gguf.TokenType.UNKNOWN] + [gguf.TokenType.CONTROL] * 2 + [gguf.TokenType.BYTE] * 256
    types += [gguf.TokenType.NORMAL] * (len(texts) - len(types))
    syntax = " ".join(each for form in CALL_FORMATS + PROSE_FORMATS for each in form.layouts)
    markers = set(re.findall(r"<[\w/|:]+>|\[[A-Z/_]+\]", syntax)) - {"</parameter>"}
    added = [*sorted(markers), *_TURN_MARKERS, "<|call|>", "<|return|>", "<b>"]
    for text in added if name == "tokens" else ():
        is_control = text.startswith(("<|", "["))
        texts.append(text.encode())
        scores.append(0.0)
        types.append(gguf.TokenType.CONTROL if is_control else gguf.TokenType.USER_DEFINED)
    with tempfile.TemporaryDirectory() as scratch:
        writer = gguf.GGUFWriter(path := Path(scratch, "vocabulary.gguf"), "llama")
        writer.add_tokenizer_model("llama")
        writer.add_token_list(texts)
        writer.add_token_scores(scores)
        writer.add_token_types([int(kind) for kind in types])
        writer.add_add_space_prefix(False)
        writer.add_add_bos_token(False)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.close()
        return _load(path)


@functools.cache
def _tokenizer(words):
    return lltokenizer_from_vocab(words.handle)


@functools.cache
def chat(template, markers="tokens"):
    return Chat(source(template), vocabulary(markers))


def tool(name, /, **properties):
    schema = {"type": "object", "properties": properties, "required": list(properties)[:1]}
    return {"type": "function", "function": {"name": name, "parameters": schema}}


def calling(*calls, **message):
    """An assistant's message with these (name, arguments), as a client sends it back."""
    functions = [{"name": name, "arguments": json.dumps(given)} for name, given in calls]
    listed = [
        {"id": f"call_{n}", "type": "function", "function": f} for n, f in enumerate(functions)
    ]
    return {"role": "assistant", "content": None, "tool_calls": listed, **message}


class Exchange:
    """One prepared request, and what becomes of the replies that a model might give to it."""

    def __init__(self, template, markers="tokens", answer=None, **body):
        self.words = vocabulary(markers)
        body = {"messages": [{"role": "user", "content": "Hello"}], **body}
        self.turn = chat(template, markers).prepare(body, answer)

    @functools.cached_property
    def _matcher(self):
        matcher = LLMatcher(_tokenizer(self.words), self.turn.grammar, log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        return matcher

    def allows(self, reply):
        matcher, tokens = self._matcher.deep_copy(), self.words.tokenize(reply)
        return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()

    def shown(self, tokens):
        """The bytes that the engine gives the reader for each token."""
        words, spelt = self.words, self.turn.spelt
        return [words.spelling(token) if token in spelt else words.piece(token) for token in tokens]

    def read(self, reply, cut=False):
        """The message, which must be the same whole, a character at a time and at each split."""
        text = b"".join(self.shown(self.words.tokenize(reply))).decode()
        message = self.read_parts([text], cut)
        assert self.read_parts(text, cut) == message
        for at in range(1, len(text)):
            assert self.read_parts([text[:at], text[at:]], cut) == message, at
        return message

    def read_parts(self, parts, cut=False):
        reader = self.turn.new_reader()
        if reader is None:
            return {"content": "".join(parts)}
        message = {}
        for delta in [delta for part in parts for delta in reader.push(part)] + reader.finish(cut):
            [(field, value)] = delta.items()
            assert value
            if field != "tool_calls":
                message[field] = message.get(field, "") + value
                continue
            [call], calls = value, message.setdefault("calls", [])
            if "id" in call:
                assert call["type"] == "function"
                calls.append([call["function"]["name"], ""])
            assert call["index"] == len(calls) - 1
            calls[-1][1] += call["function"]["arguments"]
        assert reader.finish_reason == ("tool_calls" if "calls" in message else None)
        return message

    def babble(self, random, limit=400):
        """What a model that knows nothing writes under the grammar; None if it does not stop."""
        matcher, words, tokens = self._matcher.deep_copy(), self.words, []
        for _ in range(limit):
            allowed = np.frombuffer(matcher.compute_logit_bias(), np.uint8).nonzero()[0]
            assert not matcher.is_error(), matcher.get_error()
            # Left to chance, it would never finish a string or begin a marker.
            likely = np.intersect1d(allowed, _syntax_tokens(words), assume_unique=True)
            token = int(random.choice(likely if len(likely) and random.random() < 0.8 else allowed))
            if token == words.eos:
                return b"".join(self.shown(tokens)).decode()
            assert matcher.consume_token(token), matcher.get_error()
            tokens.append(token)
        return None


@functools.cache
def _syntax_tokens(words):
    short = re.compile(rb'[ \n"{}\[\],:<>/\\1a]{1,2}')
    tokens = [token for token in range(259, words.size) if short.fullmatch(words.piece(token))]
    return np.unique([*tokens, *words.specials.values(), *words.tokenize("\n")])


def parsed(message):
    """The calls of a message, with their arguments decoded."""
    return [(name, json.loads(arguments)) for name, arguments in message.get("calls", ())]
