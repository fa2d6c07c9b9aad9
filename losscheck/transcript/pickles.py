"""Recognising a pickle without loading it, since loading one runs whatever code it holds."""

import re
from pathlib import Path

from losscheck.errors import UsageError

PICKLE_OPENING = 512  # bytes, within which a zip file names its first member

_SUFFIXES = (".pt", ".pth", ".pkl", ".pickle")
_PICKLE = re.compile(rb"\x80[\x02-\x05]|\([dl]p0\n|[}\]]q\x00")  # protocols 2 to 5, 0 and 1
_TORCH_ZIP = re.compile(rb"PK\x03\x04.*data\.pkl", re.DOTALL)
_TORCH_LEGACY = b"\x80\x02\x8a\x0a"  # the start of torch's magic number
_JSON = re.compile(rb"(\xef\xbb\xbf)?\s*[{\[]")


def refuse_a_pickle(path: str | Path, opening: bytes) -> None:
    by_torch = bool(_TORCH_ZIP.match(opening)) or opening.startswith(_TORCH_LEGACY)
    named = Path(path).suffix.lower() in _SUFFIXES and not _JSON.match(opening)
    if not (by_torch or named or _PICKLE.match(opening)):
        return
    name, converted = str(path), f"{path}.jsonl"
    load = f"pickle.load(open({name!r}, 'rb'))"
    if by_torch:
        load = f"torch.load({name!r}, map_location='cpu', weights_only=False)"
    raise UsageError(
        f"{path} is a pickle. Loading one can run any code, so losscheck never does. If you trust "
        "it, convert it in the Python that wrote it, and audit the result:\n\n"
        f"import json, {'torch' if by_torch else 'pickle'}\n"
        f"data = {load}\n"
        "data = getattr(data, 'batch', data)\n"
        "data = data if isinstance(data, list) else dict(data).get('samples', [dict(data)])\n"
        "plain = lambda x: x.tolist() if hasattr(x, 'tolist') else str(x)\n"
        f"with open({converted!r}, 'w') as file:\n"
        "    for row in data:\n"
        "        print(json.dumps(getattr(row, '__dict__', row), default=plain), file=file)\n"
    )
