"""Text to tokens and back."""

import ctypes
import functools
import itertools
import re
from collections.abc import Iterable, Iterator

import numpy as np
from llama_cpp import llama_cpp

# Noncharacters, which Unicode sets aside for a program's own use. No token spans this mark.
DEFUSED = "\ufdd0\ufdd1"
_SURROGATE = re.compile("[\ud800-\udfff]")
# Of the tokens added to a vocabulary, those in brackets give a conversation its structure.
# Gemma's HTML tags do not, and nor do the runs of blanks that others add.
_BRACKETED = re.compile(r"[<\[\uff5c].+[>\]\uff5c]")
_HTML = re.compile(
    r"</?([abisu]|h[1-6]|t[dhr]|t(able|body|foot|head)|blockquote|body|caption|code|div|em"
    r"|footer|html|iframe|img|li|span|strong|su[bp]|ul)>"
)
_ADDED = (
    llama_cpp.LLAMA_TOKEN_ATTR_CONTROL
    | llama_cpp.LLAMA_TOKEN_ATTR_UNKNOWN
    | llama_cpp.LLAMA_TOKEN_ATTR_USER_DEFINED
)
_SECTION = 4096


class Vocabulary:
    def __init__(self, model: llama_cpp.llama_model_p) -> None:
        vocab = llama_cpp.llama_model_get_vocab(model)
        assert vocab is not None
        self.handle = vocab
        self.size = llama_cpp.llama_vocab_n_tokens(vocab)
        self.piece = functools.cache(functools.partial(self._piece, special=False))
        self.spelling = functools.cache(functools.partial(self._piece, special=True))
        every = range(self.size)
        self.end_tokens = frozenset(t for t in every if llama_cpp.llama_vocab_is_eog(vocab, t))
        self.longest_token = max(len(llama_cpp.llama_vocab_get_text(vocab, t)) for t in every)
        self.bos = llama_cpp.llama_vocab_bos(vocab)
        self.eos = llama_cpp.llama_vocab_eos(vocab)
        self._adds_bos = llama_cpp.llama_vocab_get_add_bos(vocab)
        # The tokens that a grammar must name, because llguidance never takes them for text.
        self.specials: dict[str, int] = {}
        self.unknown_tokens: list[int] = []
        markers = set()
        # For each token that is found before the text is split, whether it takes blanks before it.
        added: dict[str, bool] = {}
        for token in every:
            kind = llama_cpp.llama_vocab_get_attr(vocab, token)
            if kind & _ADDED:
                added[self.text_of(token)] = bool(kind & llama_cpp.LLAMA_TOKEN_ATTR_LSTRIP)
            if kind & (llama_cpp.LLAMA_TOKEN_ATTR_CONTROL | llama_cpp.LLAMA_TOKEN_ATTR_UNKNOWN):
                markers.add(text := self.text_of(token))
                if text and kind & llama_cpp.LLAMA_TOKEN_ATTR_CONTROL:
                    self.specials[text] = token
                elif kind & llama_cpp.LLAMA_TOKEN_ATTR_UNKNOWN:
                    self.unknown_tokens.append(token)
            elif kind & llama_cpp.LLAMA_TOKEN_ATTR_USER_DEFINED:
                text = self.text_of(token)
                if _BRACKETED.fullmatch(text) and not _HTML.fullmatch(text):
                    markers.add(text)
                if text.startswith("<") and text.endswith(">"):
                    self.specials[text] = token
        self._marker_start = _start_of(marker for marker in markers if len(marker) > 1)
        self._seam = _start_of(_seams(markers, added))
        around = self._tokenize("", add_special=True)
        #: The special tokens that the model wants before a text, and after it.
        self.opening, self.closing = around[: self._adds_bos], around[self._adds_bos :]
        self.adds_space = b"".join(map(self.piece, self._tokenize("a"))).startswith(b" ")

    def text_of(self, token: int) -> str:
        """How a token is spelt, control tokens included."""
        return "" if token < 0 else self.spelling(token).decode(errors="replace")

    def stored_text(self, token: int) -> str:
        """As the tokenizer's own files have it, with its signs for blanks."""
        return str(llama_cpp.llama_vocab_get_text(self.handle, token).decode(errors="replace"))

    def _piece(self, token: int, special: bool) -> bytes:
        size = -llama_cpp.llama_token_to_piece(self.handle, token, b"", 0, 0, special)
        buffer = ctypes.create_string_buffer(size)
        llama_cpp.llama_token_to_piece(self.handle, token, buffer, size, 0, special)
        return buffer.raw

    def defuse(self, text: str) -> str:
        """Mark the control tokens that a client typed, so that `tokenize` keeps them as text."""
        return self._marker_start.sub(rf"\g<0>{DEFUSED}", text)

    def tokenize(self, text: str, is_start: bool = True) -> list[int]:
        """The tokens of a prompt. Its start has one BOS, if the model wants it."""
        # In parts, because llama.cpp finds added tokens even when told not to parse special ones.
        tokens: list[int] = []
        for at, part in enumerate(text.split(DEFUSED)):
            first, *others = self._sections(part)
            tokens += self._tokenize_continuation(first) if at else self._tokenize(first)
            for section in others:
                tokens += self._tokenize(section)
        lacks_bos = is_start and self._adds_bos and tokens[:1] != [self.bos]
        return [self.bos, *tokens] if lacks_bos else tokens

    def _sections(self, text: str) -> Iterator[str]:
        """llama.cpp takes time with the square of the number of control tokens in one text."""
        start = 0
        while seam := self._seam.search(text, start + _SECTION):
            yield text[start : seam.start()]
            start = seam.start()
        yield text[start:]

    def encode(self, text: str, add_special: bool = False, parse_special: bool = True) -> list[int]:
        """The tokens of a text just as it is."""
        if not parse_special or len(text) <= _SECTION:
            return self._tokenize(text, add_special, parse_special)
        tokens = list(itertools.chain.from_iterable(map(self._tokenize, self._sections(text))))
        return [*self.opening, *tokens, *self.closing] if add_special else tokens

    def tokenize_input(self, text: str) -> list[int]:
        """The tokens of a text to embed, between whichever special ones the model wants."""
        return self._tokenize(text, add_special=True, parse_special=False)

    def tokenize_reply(self, text: str) -> list[int]:
        """The tokens in which a model would likely write this text."""
        return [t for part in self._sections(text) for t in self._tokenize_continuation(part)]

    def _tokenize_continuation(self, text: str) -> list[int]:
        """SentencePiece puts a space before a text, so a line break goes first to take it."""
        lead, tokens = self._tokenize("\n"), self._tokenize("\n" + text)
        return tokens[len(lead) :] if tokens[: len(lead)] == lead else self._tokenize(text)

    def _tokenize(
        self, text: str, add_special: bool = False, parse_special: bool = True
    ) -> list[int]:
        data = well_formed(text).encode()
        # SentencePiece turns a space into three bytes, and may add one.
        room = 3 * len(data) + 8
        tokens = np.empty(room, np.int32)
        first = llama_cpp.llama_token.from_buffer(tokens.data)
        count = llama_cpp.llama_tokenize(
            self.handle, data, len(data), first, room, add_special, parse_special
        )
        listed: list[int] = tokens[:count].tolist()
        return listed


def well_formed(text: str) -> str:
    """JSON can carry half of a surrogate pair, which UTF-8 cannot."""
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


def _seams(markers: set[str], added: dict[str, bool]) -> list[str]:
    """The markers before which a text can be cut with no change to its tokens."""
    words = [marker for marker in markers if len(marker) > 1 and not added[marker]]
    initials = {word[0] for word in words}
    # Another token could run into a marker that begins as that token ends.
    ends = {text[at:] for text in added for at in range(1, len(text)) if text[at] in initials}
    ends |= {text for text, takes_blanks in added.items() if takes_blanks}
    return [w for w in words if not any(w.startswith(end) or end.startswith(w) for end in ends)]


def _start_of(words: Iterable[str]) -> re.Pattern[str]:
    """Matches the first character of any of the words."""
    starts = [f"{initial}(?={_any_of(rests)})" for initial, rests in _by_initial(words).items()]
    return re.compile("|".join(starts) or "(?!)")


def _by_initial(words: Iterable[str]) -> dict[str, list[str]]:
    groups = itertools.groupby(sorted(words), key=lambda word: re.escape(word[0]))
    return {initial: [word[1:] for word in group] for initial, group in groups}


def _any_of(words: list[str]) -> str:
    """A pattern shaped as a trie: a flat one would try thousands of tokens at every bracket."""
    if "" in words:
        return ""
    branches = [initial + _any_of(rests) for initial, rests in _by_initial(words).items()]
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"
