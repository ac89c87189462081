"""Counting tokens, and turning text into tokens and back."""

from tokenweir.apis.other import Auxiliary


class Tokenize(Auxiliary):
    endpoint = "tokenize"
    paths = (
        *("/tokenize", "/detokenize", "/apply-template", "/messages/count_tokens"),
        *("/chat/completions/input_tokens", "/responses/input_tokens"),
    )
