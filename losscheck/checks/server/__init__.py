"""`check_server`: the decoder's scenarios and the serving scenarios, on an engine's server."""

from collections.abc import Sequence
from pathlib import Path

import torch

from losscheck.checks.server.hosting import hosted
from losscheck.checks.server.options import ServerCheckOptions
from losscheck.checks.server.run import check_at
from losscheck.keywords import Progress, given, names_its_keywords
from losscheck.report import Report


@names_its_keywords
def check_server(
    url: str | None = None,
    *,
    probe: str | Path | None = None,
    serve: str | None = None,
    family: str | None = None,
    only: str | Sequence[str] | None = None,
    skip: str | Sequence[str] | None = None,
    dtype: str | torch.dtype | None = None,
    logit_tolerance: float | None = None,
    order: str | None = None,
    resolution: float | None = None,
    max_tokens: int | None = None,
    max_context: int | None = None,
    resend: str | Path | None = None,
    concurrency: int | None = None,
    served_model: str | None = None,
    api_key_env: str | None = None,
    timeout: float | None = None,
    start_timeout: float | None = None,
    seed: int = 0,
    alpha: float = 1e-6,
    strict: bool = False,
    fail_fast: bool = False,
    progress: Progress | None = None,
) -> Report:
    """Check the server at `url`, which holds the probe in the folder `probe`.

    Or give `serve`, a command that starts a server. `{port}`, `{target}`, `{draft}`,
    `{target_gguf}` and `{draft_gguf}` in it are filled in, and the server is ended afterwards.
    The keywords are the flags of `losscheck check`, and None leaves one at its default.
    """
    options = ServerCheckOptions(**given(locals()))
    with hosted(options) as host:
        return check_at(host, options)
