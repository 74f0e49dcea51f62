"""Tiny tokenizers that need no download. Each character is a token, and its id is its code."""

from tokenizers import Tokenizer, decoders, models

END = 128


def characters(*special, without=""):
    """`special` are the added tokens, from the id `END` on."""
    vocabulary = {chr(code): code for code in range(END) if chr(code) not in without}
    special = special or ("<eos>",)
    vocabulary |= {token: id for id, token in enumerate(special, END)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], unk_token="?" if not without else "missing"))
    tokenizer.add_special_tokens(list(special))
    tokenizer.decoder = decoders.Fuse()
    return tokenizer


def ids_of(text):
    return [*text.encode(), END]


def text_of(row):
    """The inverse of tokenizing one text with `characters()`."""
    *codes, end = row["input_ids"]
    assert end == END
    return bytes(codes).decode()
