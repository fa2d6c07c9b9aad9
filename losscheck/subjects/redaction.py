"""Keeping keys and passwords out of text, however a server has encoded them."""

import re
from base64 import b64encode
from collections.abc import Iterable
from html import escape

HIDDEN = "***"

_SHORT = 8  # a shorter secret, such as "1", is hidden only where it stands as a word
_USER = re.compile(r"(?<![^\s'\"=(])(\w+://|(?=[^\s/@:]*:))\S*(?<!/)@(?=[\w\[])")
_QUERY = re.compile(r"\?[\w.%-]+=[^\s'\"]*[^\s'\".,:]")


class Redactor:
    def __init__(self, secrets: Iterable[str]) -> None:
        forms = {form for secret in secrets if secret for form in (secret, *_in_base64(secret))}
        patterns = [_pattern(form) for form in sorted(forms, key=len, reverse=True)]
        self._pattern = re.compile("|".join(patterns)) if patterns else None

    def __call__(self, text: str) -> str:
        return self._pattern.sub(HIDDEN, text) if self._pattern else text


def without_credentials(text: str) -> str:
    """`text` without the user, password and query of anything that may be meant for a URL."""
    return _QUERY.sub(f"?{HIDDEN}", _USER.sub(rf"\1{HIDDEN}@", text))


def _pattern(secret: str) -> str:
    spelled = "".join(map(_spellings, secret))
    return spelled if len(secret) >= _SHORT else rf"(?:(?<!\w)|(?<=%\w\w)){spelled}(?!\w)"


def _spellings(character: str) -> str:
    """As it is, or escaped for JSON, a URL or HTML, also several times over."""
    code, units = ord(character), character.encode("utf-16-be", "surrogatepass").hex(" ", 2).split()
    in_hex = [
        "".join(rf"\\{{1,8}}u{unit}" for unit in units),
        "".join(f"%(?:25){{0,3}}{byte:02x}" for byte in character.encode(errors="replace")),
        f"&#x0*{code:x};",
    ]
    plain = [re.escape(character)]
    if not character.isalnum():
        plain = [rf"\\{{0,8}}{plain[0]}", re.escape(escape(character)), *[r"\+"] * (code == 32)]
    return f"(?:(?i:{'|'.join(in_hex)})|&#0*{code};|{'|'.join(reversed(plain))})"


def _in_base64(secret: str) -> Iterable[str]:
    """The digits that the secret alone decides, at each of its three offsets in a longer text."""
    data = secret.encode(errors="replace")
    for offset in range(3):
        digits = b64encode(bytes(offset) + data).decode().rstrip("=")
        own = digits[-(-offset * 4 // 3) : (offset + len(data)) * 4 // 3]
        for form in (own, digits) if offset == 0 else (own,):
            if len(form) >= _SHORT:
                yield from (form, form.translate(str.maketrans("+/", "-_")))
