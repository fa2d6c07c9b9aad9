"""What the subjects that take tensors share: verifiers and samplers."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from losscheck.checks.harness.calls import Input
from losscheck.checks.harness.independence import judge_independence, pairs_wanted
from losscheck.checks.harness.run import Run
from losscheck.checks.harness.tokens import row_group
from losscheck.errors import SubjectError
from losscheck.models.devices import keep_freed_memory
from losscheck.report import Finding
from losscheck.subjects.function import Subject, show_call

# On a CPU, 2 MB of float32 in a call stays in its cache, and is twice as fast as 8 MB.
_CPU_ELEMENTS, _GPU_ELEMENTS = 2**19, 2**25
USUAL_ROWS = 4096  # every subject must take so many in a call

_ID_DTYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)

# Small rows are cheap in a batch, so draw more than a pass needs and see fainter faults.
CHEAP_VOCABULARY, CHEAP_SAMPLES = 64, 20_000

# In a batch of thousands a fault in one row is lost, so one scenario tests the rows of a small one.
SMALL_BATCH, SMALL_BATCH_SAMPLES = 5, 10_000


def rows_per_call(run: Run, elements_per_row: int) -> int:
    return min(USUAL_ROWS, most_rows_per_call(run, elements_per_row))


def most_rows_per_call(run: Run, elements_per_row: int) -> int:
    """A GPU that runs out of memory raises, but on a CPU the process is killed."""
    if run.device.type == "cpu":
        return min(USUAL_ROWS, max(3, _CPU_ELEMENTS // elements_per_row))
    return max(3, _GPU_ELEMENTS // elements_per_row)


def groups_of_rows(count: int) -> NDArray:
    """The group of each of `count` rows that come in small batches."""
    return np.resize([row_group(row, SMALL_BATCH) for row in range(SMALL_BATCH)], count)


def generator_for(run: Run, subject: Subject, seed: int | None) -> torch.Generator | None:
    if "generator" not in subject.names:
        return None
    return torch.Generator(run.device).manual_seed(run.seed() if seed is None else seed)


@dataclass(frozen=True)
class Answer:
    """What one call returned, which must be token ids."""

    result: Any
    call: Callable[[], str]  # in words

    def on_device(self, shape: tuple[int, ...], ids: range, device: torch.device) -> Tensor:
        """As `on_host`, but a sound tensor stays where it is, and only its extremes are read."""
        result = self.result
        if isinstance(result, Tensor) and result.dtype in _ID_DTYPES and result.shape == shape:
            with contextlib.suppress(RuntimeError):  # a failed kernel shows when it is waited for
                lowest, highest = torch.stack(result.aminmax()).tolist()
                if lowest in ids and highest in ids:
                    return result.to(device, torch.long)
        return torch.from_numpy(self.on_host(shape, ids)).to(device)

    def on_host(self, shape: tuple[int, ...], ids: range, ragged: bool = False) -> NDArray:
        """The ids, which must have `shape`. A `ragged` result is padded with -1 if short."""
        result = self.result
        try:
            if isinstance(result, Tensor):  # numpy reads a flat list several times faster
                array = np.array(result.flatten().tolist()).reshape(result.shape)
            else:
                array = np.array(result)
        except (ValueError, TypeError, RuntimeError):
            array = np.array(None)
        if array.dtype.kind not in "iu":
            kind = getattr(result, "dtype", None) or type(result).__name__
            raise self._wrong(f"{kind}; expected integer ids of shape {list(shape)}")
        if ragged and array.ndim == 1 and len(array) < shape[0]:
            array = np.pad(array, (0, shape[0] - len(array)), constant_values=-1)
        if array.shape != shape:
            raise self._wrong(f"shape {list(array.shape)}; expected {list(shape)}")
        if (outside := (array < ids.start) | (array >= ids.stop)).any():
            raise self._wrong(f"token id {array[outside][0]}, outside the vocabulary of {ids.stop}")
        return array.astype(np.int64)

    def _wrong(self, what: str) -> SubjectError:
        return SubjectError(f"{self.call()} returned {what}")


def ask(
    run: Run, subject: Subject, arguments: Callable[[], Mapping[str, Any]], of: Input, watch: bool
) -> Answer:
    """Call the subject on fresh `arguments`. With `watch`, note whether it changes them."""
    keep_freed_memory()
    given = arguments()
    if run.strided:
        given = {name: _with_gaps(value) for name, value in given.items()}

    def call() -> str:
        return show_call(subject, arguments())

    result = run.calls.make(subject, given, call, of)
    if watch and not run.calls.changed_input:
        for name, value in arguments().items():
            if name in subject.names and not _same(value, given[name]):
                run.calls.changed_input = f"{call()} changed its argument {name!r} in place."
    return Answer(result, call)


def judge_streams(
    run: Run, seeded: bool, call: Callable[[int | None], NDArray]
) -> Iterator[Finding]:
    """One seed gives one output, and other calls give others.

    `call(seed)` must be all but certain to differ between two independent calls.
    """
    if seeded:
        seed = run.seed()
        first, _, again = call(seed), call(None), call(seed)
        if not np.array_equal(first, again):
            message = f"Two calls with the same input and seed ({seed}) gave different tokens."
            cause = "the generator or seed is ignored, or some draws do not use it."
            yield run.finding("seeding", "fail", message, cause=cause)
            return
    outputs = [call(None).tobytes() for _ in range(8)]
    if len(set(outputs)) < len(outputs):
        message = "Two calls that share no seed gave the same tokens in every row."
        cause = "calls repeat one random stream, or the subject does not sample."
        yield run.finding("seeding", "fail", message, cause=cause)
    else:
        repeats = "One seed gave one output, and " if seeded else ""
        yield run.finding("seeding", "pass", f"{repeats}8 independent calls gave 8 outputs.")


def judge_rows_and_calls(run: Run, rows: int, call: Callable[[], NDArray]) -> Iterator[Finding]:
    """`call` gives the outputs `[rows, positions]` for copies of one input."""
    count, alpha = pairs_wanted(run, 2 * rows), run.alpha / 2
    outputs = np.stack([call() for _ in range(2 * count)])
    if rows > 1:
        pairs = {
            f"rows {a} and {b} of a batch": (outputs[:, a], outputs[:, b])
            for a, b in ((0, 1), (0, 2), (2, 3), (0, 3))
        }
        cause = "the rows of a batch share a coin or a noise vector."
        yield judge_independence(run, "batching", pairs, cause, alpha)
    ends = outputs[:, sorted({0, rows - 1})].reshape(2 * count, -1)
    pairs = {"successive calls": (ends[0::2], ends[1::2])}
    yield judge_independence(run, "seeding", pairs, "noise or state is kept between calls.", alpha)


def _with_gaps(value: Any) -> Any:
    if not (isinstance(value, Tensor) and value.is_floating_point()):
        return value
    return torch.stack([value, value.flip(-1)], -1)[..., 0]


def _same(first: Any, second: Any) -> bool:
    if isinstance(first, Tensor):
        return first.shape == second.shape and torch.equal(first, second)
    return not isinstance(first, list) or first == second
