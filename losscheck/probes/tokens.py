"""The tokenizer of every probe: a byte's id is its value, and 16 letters are all that is said."""

from typing import Any

LETTERS = "abcdefghijklmnop"
LETTER_IDS = tuple(LETTERS.encode())
EOS_SWITCH = "~"  # anywhere in the context, it makes the EOS about as likely as a letter
EOS_SWITCH_ID = ord(EOS_SWITCH)
EOS, EOS_ID = "<|endoftext|>", 257
LIVE_IDS = (*LETTER_IDS, EOS_ID)
VOCABULARY_SIZE = 288  # a multiple of 32, as some kernels need
CHAT_TEMPLATE = "{% for message in messages %}{{ message['content'] }}{% endfor %}"

_SPECIAL = [EOS, *(f"<|unused{i}|>" for i in range(EOS_ID + 1, VOCABULARY_SIZE))]


def tokenizer_json() -> dict[str, Any]:
    """A byte-level BPE. llama.cpp needs one merge, so two bytes that UTF-8 never holds merge."""
    from tokenizers.pre_tokenizers import ByteLevel

    alphabet = ByteLevel.alphabet()  # a byte that does not print is spelt from U+0100 on
    stand_ins = iter(sorted(symbol for symbol in alphabet if ord(symbol) > 255))
    symbols = [chr(byte) if chr(byte) in alphabet else next(stand_ins) for byte in range(256)]
    tokens = [*symbols, symbols[255] * 2, *_SPECIAL]
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": tokens.index(token), "content": token, **flags, "special": True}
            for token in _SPECIAL
        ],
        "normalizer": None,
        "pre_tokenizer": byte_level,
        "post_processor": byte_level,
        "decoder": byte_level,
        "model": {
            "type": "BPE",
            "vocab": {token: i for i, token in enumerate(tokens)},
            "merges": [f"{symbols[255]} {symbols[255]}"],
        },
    }


def tokenizer_config(context_length: int) -> dict[str, Any]:
    return {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": EOS,
        "pad_token": EOS,
        "model_max_length": context_length,
        "clean_up_tokenization_spaces": False,
        "chat_template": CHAT_TEMPLATE,
    }
