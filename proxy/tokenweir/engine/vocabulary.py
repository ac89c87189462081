"""Text to tokens and back."""

import ctypes
import functools
import re

from llama_cpp import llama_cpp

_SURROGATE = re.compile("[\ud800-\udfff]")
# A noncharacter, which Unicode sets aside for a program's own use.
_DEFUSED = "\ufdd0"


class Vocabulary:
    def __init__(self, model: llama_cpp.llama_model_p) -> None:
        vocab = llama_cpp.llama_model_get_vocab(model)
        assert vocab is not None
        self._vocab = vocab
        self.size = llama_cpp.llama_vocab_n_tokens(vocab)
        every = range(self.size)
        self.end_tokens = frozenset(t for t in every if llama_cpp.llama_vocab_is_eog(vocab, t))
        self._controls = {
            self.text_of(token): token
            for token in every
            if llama_cpp.llama_vocab_is_control(vocab, token) and len(self.text_of(token)) > 1
        }
        longest_first = sorted(self._controls, key=len, reverse=True)
        self._control = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self.longest_token = max(len(llama_cpp.llama_vocab_get_text(vocab, t)) for t in every)
        self.bos = llama_cpp.llama_vocab_bos(vocab)
        self.eos = llama_cpp.llama_vocab_eos(vocab)
        self._adds_bos = llama_cpp.llama_vocab_get_add_bos(vocab)
        self.piece = functools.cache(self._piece)

    def text_of(self, token: int) -> str:
        """How a token is spelt, control tokens included."""
        return "" if token < 0 else self._piece(token, special=True).decode(errors="replace")

    def _piece(self, token: int, special: bool = False) -> bytes:
        size = -llama_cpp.llama_token_to_piece(self._vocab, token, b"", 0, 0, special)
        buffer = ctypes.create_string_buffer(size)
        llama_cpp.llama_token_to_piece(self._vocab, token, buffer, size, 0, special)
        return buffer.raw

    def defuse(self, text: str) -> str:
        """Mark the control tokens that a user typed, so that `tokenize` keeps them as text."""
        return self._control.sub(lambda found: found[0][0] + _DEFUSED + found[0][1:], text)

    def tokenize(self, text: str) -> list[int]:
        """The tokens of a prompt, starting with one BOS if the model wants it."""
        if _DEFUSED in text:
            tokens = []
            for position, part in enumerate(self._control.split(text)):
                if position % 2:
                    tokens.append(self._controls[part])
                else:
                    tokens += self._tokenize(part.replace(_DEFUSED, ""), parse_special=False)
        else:
            tokens = self._tokenize(text, parse_special=True)
        return [self.bos, *tokens] if self._adds_bos and tokens[:1] != [self.bos] else tokens

    def _tokenize(self, text: str, parse_special: bool) -> list[int]:
        data = _SURROGATE.sub("\ufffd", text).encode()
        # SentencePiece turns a space into three bytes, and may add one.
        room = 3 * len(data) + 8
        tokens = (llama_cpp.llama_token * room)()
        count = llama_cpp.llama_tokenize(
            self._vocab, data, len(data), tokens, room, False, parse_special
        )
        return tokens[:count]
