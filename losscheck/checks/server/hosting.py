"""Where the server is, and its probe: as the user gives them, or written and started here."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from losscheck.checks.server.options import ServerCheckOptions
from losscheck.errors import UsageError
from losscheck.probes import Probe, open_probe, write_probe
from losscheck.subjects.launch import Launched, launch


@dataclass(frozen=True)
class Host:
    url: str
    probe: Probe
    launched: Launched | None = None  # if the server is ours


@contextmanager
def hosted(options: ServerCheckOptions) -> Iterator[Host]:
    with ExitStack() as stack:
        if options.probe is None:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="losscheck-probe-"))
            probe = write_probe(folder, options.family or "attention")
        else:
            probe = open_probe(options.probe)
        if options.family not in (None, probe.family):
            raise UsageError(
                f"{options.probe} is of the family {probe.family}, not {options.family}"
            )
        if options.serve is None:
            yield Host(str(options.url), probe)
            return
        options.progress("Starting the server", 0, None)
        launched = stack.enter_context(launch(options.serve, probe.paths, options.start_timeout))
        yield Host(launched.url, probe, launched)
