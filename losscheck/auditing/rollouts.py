"""`losscheck.check_rollouts`: a training step's two columns of logprobs, from its tensors."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from losscheck.auditing.options import AuditOptions
from losscheck.auditing.trainer import ONLY_THE_COLUMNS
from losscheck.errors import UsageError
from losscheck.judges.counting import active_settings
from losscheck.judges.rounding import Array, Precision
from losscheck.judges.trainer.columns import Columns, Rollout
from losscheck.judges.trainer.finding import coverage_of, judge_columns
from losscheck.keywords import names_its_keywords
from losscheck.report import Report
from losscheck.transcript import Generation
from losscheck.transcript.generation import describe_unequal
from losscheck.transcript.records import describe_problem
from losscheck.transcript.rollouts import by_temperature

Rows: TypeAlias = torch.Tensor | NDArray[Any] | Sequence[Any]
"""`[B, T]`, a list of rollouts of any lengths, or one rollout `[T]`."""

_BY_TOKEN = ("rollout_logprobs", "trainer_logprobs", "mask", "token_ids", "temperatures")


@names_its_keywords
def check_rollouts(
    rollout_logprobs: Rows,
    trainer_logprobs: Rows,
    *,
    mask: Rows | None = None,
    token_ids: Rows | None = None,
    prompt_token_ids: Rows | None = None,
    attention_mask: Rows | None = None,
    temperature: float | None = None,
    temperatures: Rows | None = None,
    settings: Mapping[str, Any] | None = None,
    model: Any = None,
    revision: str | None = None,
    adapter: str | Path | None = None,
    trust_remote_code: bool = False,
    max_memory: int | str | None = None,
    dtype: str | torch.dtype | None = None,
    logit_tolerance: float | None = None,
    device: str | torch.device = "auto",
    alpha: float = 1e-6,
) -> Report:
    """Tell whether the sampler's logprobs are the trainer's, to within rounding.

    `mask` is 0 at padding and at tokens that were not sampled. A `model` says which column is
    wrong; it needs `token_ids` and `prompt_token_ids`, whose left padding `attention_mask` marks.
    """
    started = time.perf_counter()
    stated = {**(settings or {}), **({} if temperature is None else {"temperature": temperature})}
    options = AuditOptions(
        model=model,
        revision=revision,
        adapter=adapter,
        trust_remote_code=trust_remote_code,
        max_memory=max_memory,
        settings=stated,
        dtype=dtype,
        logit_tolerance=logit_tolerance,
        device=device,
        alpha=alpha,
    )
    if model is not None and (token_ids is None or prompt_token_ids is None):
        raise UsageError("a model needs token_ids= and prompt_token_ids= to score")
    given = (rollout_logprobs, trainer_logprobs, mask, token_ids, temperatures)
    named = dict(zip(_BY_TOKEN, given, strict=True))
    named |= {"prompt_token_ids": prompt_token_ids, "attention_mask": attention_mask}
    step = _Step({n: _rows(n, rows) for n, rows in named.items() if rows is not None}, options)
    columns = Columns(Precision.of(dtype, logit_tolerance))
    columns.stated.update(active_settings(Generation(settings=dict(options.settings))))
    for number in range(len(step)):
        columns.add(step.rollout(number))
    if not columns.lines:
        why = "the mask leaves no token to judge: 1 marks a sampled one"
        raise UsageError("the columns are empty" if mask is None else why)
    results = judge_columns(columns, alpha, options.target, step.generations)
    results.coverage.append(coverage_of(columns))
    if any(each.details.get("wrong_column") == "both" for each in results.findings):
        message = "Neither column is the model's. Check its weights, the prompts and the settings."
        results.add("logprobs", "fail", message, scenario="values")
    drawn = "distribution: whether the tokens were drawn by these logprobs, which `audit` tests"
    results.untested.append(drawn if options.target else ONLY_THE_COLUMNS)
    seconds = time.perf_counter() - started
    return Report(
        kind="audit",
        subject="rollouts",
        options=options.described(),
        seconds=seconds,
        **vars(results),
    )


def _rows(name: str, given: Rows) -> Any:
    """Something that has a length, and a rollout at each index."""
    if isinstance(given, str | Mapping) or not np.iterable(given):
        raise UsageError(f"{name} must be a tensor, an array or a list, not {type(given).__name__}")
    if not len(given):
        return []
    first = given[0]
    return given if getattr(first, "ndim", isinstance(first, Sequence)) else [given]


@dataclass(frozen=True)
class _Step:
    rows: Mapping[str, Any]
    options: AuditOptions

    def __len__(self) -> int:
        sizes = {name: len(rows) for name, rows in self.rows.items()}
        if len(set(sizes.values())) > 1:
            listed = ", ".join(f"{name} has {size:,}" for name, size in sizes.items())
            raise UsageError(f"the columns have unequal numbers of rollouts: {listed}")
        return sizes["rollout_logprobs"]

    def rollout(self, number: int) -> Rollout:
        row = self._row(number)
        return Rollout(
            number,
            row["rollout_logprobs"],
            row["trainer_logprobs"],
            row["mask"],
            tokens=row.get("token_ids"),
            prompt=hash(tuple(row["prompt_token_ids"].tolist())),
            temperature=row.get("temperatures", self.options.settings.get("temperature", 1.0)),
        )

    def generations(self, numbers: set[int]) -> Iterator[Generation]:
        for number in sorted(numbers):
            row = self._row(number)
            row["token_ids"] = row["token_ids"] * (row["mask"] | (row["token_ids"] >= 0))
            row["logprobs"] = row.pop("rollout_logprobs")
            fields: dict[str, Any] = {name: values.tolist() for name, values in row.items()}
            fields["settings"] = dict(self.options.settings)
            try:
                yield from map(Generation.model_validate, by_temperature(fields))
            except ValueError as error:
                raise UsageError(f"rollout {number + 1}: {describe_problem(error)}") from error

    def _row(self, number: int) -> dict[str, Array]:
        row = {name: _array(name, rows[number]) for name, rows in self.rows.items()}
        sizes = {name: len(row[name]) for name in _BY_TOKEN if name in row}
        if len(set(sizes.values())) > 1:
            raise UsageError(f"rollout {number + 1}: {describe_unequal(sizes)}")
        size, prompt = sizes["rollout_logprobs"], row.get("prompt_token_ids", np.zeros(0, int))
        mask = row.get("mask", np.ones(size, bool))
        sampled = mask == 1
        if not (sampled | (mask == 0)).all():
            raise UsageError(f"rollout {number + 1}: a mask holds only 0 and 1")
        if (real := row.pop("attention_mask", None)) is not None:
            if len(prompt) and len(real) not in (len(prompt), len(prompt) + size):
                raise UsageError(
                    f"rollout {number + 1}: attention_mask has {len(real):,} entries, for a prompt "
                    f"of {len(prompt):,} and an output of {size:,}"
                )
            if len(real) != len(prompt) and len(real) >= size:
                sampled &= real[len(real) - size :] != 0
            prompt = prompt[real[: len(prompt)] != 0]
        return row | {"mask": sampled, "prompt_token_ids": prompt}


def _array(name: str, row: Any) -> Array:
    if isinstance(row, torch.Tensor):
        row = row.detach().cpu()
        row = row.float() if row.dtype == torch.bfloat16 else row
    try:
        array = np.asarray(row)
    except ValueError as error:
        raise UsageError(f"{name} must hold one number for each token") from error
    if array.ndim != 1 or array.dtype.kind not in "biuf":
        found = f"{array.dtype} of shape {list(array.shape)}"
        raise UsageError(f"{name} must hold one number for each token, but a rollout is {found}")
    return array
