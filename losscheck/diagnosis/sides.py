"""The two sides of a diagnosis: opening them, and getting their generations."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from losscheck.diagnosis.plan import DiagnoseOptions, with_prompts
from losscheck.judges.greedy.pairing import require_greedy
from losscheck.keywords import Progress
from losscheck.models.devices import dtype_name
from losscheck.models.loading import ModelCopies
from losscheck.subjects.recording import Recorded
from losscheck.subjects.source import Request
from losscheck.subjects.sources import is_saved, open_source, runs_here
from losscheck.transcript import Generation, write_transcript


@dataclass(frozen=True)
class RunShape:
    dtype: torch.dtype | None = None  # as the user named it
    batch_size: int = 1
    concurrency: int = 1

    def label(self, among: Sequence["RunShape"]) -> str:
        """What sets it apart from the others."""
        return ", ".join(
            dtype_name(value) if name == "dtype" else f"{name}={value}"
            for name, value in vars(self).items()
            if any(getattr(other, name) != value for other in among)
        )


@dataclass(frozen=True)
class SideRun:
    generations: list[Generation]
    speculated: bool | None


class SideSource:
    """A source, which is run at most once in each scenario."""

    def __init__(
        self,
        role: str,
        spec: str,
        plan: DiagnoseOptions,
        model: ModelCopies | None,
        draft: ModelCopies | None,
    ) -> None:
        self.role, self.plan, self.model = role, plan, model
        self.source = open_source(
            spec, model, server=plan.server, draft=draft, num_draft_tokens=plan.num_draft_tokens
        )
        self.name = self.source.name
        self.saved: list[Generation] | None = None
        if is_saved(self.source):
            self.saved = with_prompts(list(self.source.as_written()), plan, self.name)
            require_greedy(self.saved, self.name)
        self._runs: dict[RunShape, SideRun] = {}

    @property
    def may_be_sampled(self) -> bool:
        return any("temperature" not in one.settings for one in self.saved or ())

    def run(
        self,
        requests: Sequence[Request],
        scenario: RunShape,
        track: Progress,
        save: Path | None = None,
    ) -> SideRun:
        if scenario not in self._runs:
            self._runs[scenario] = self._fresh(requests, scenario, track, save)
        return self._runs[scenario]

    def close(self) -> None:
        self.source.close()

    def _fresh(
        self, requests: Sequence[Request], scenario: RunShape, track: Progress, save: Path | None
    ) -> SideRun:
        if self.saved is not None:
            if save:
                write_transcript(save, self.saved)
            return SideRun(self.saved, self.source.speculation_ran())
        source = self.source
        at_once = scenario.concurrency if source.capabilities.served else scenario.batch_size
        if runs_here(source):
            source = replace(source, dtype=scenario.dtype or source.model.stored_dtype)
        generations: list[Generation] = []
        track(f"Running the {self.role}", 0, len(requests))
        with ExitStack() as stack:
            if save:
                source = stack.enter_context(Recorded(source, save, resume=self.plan.resume))
            for generation in source.generate(requests, concurrency=at_once):
                generations.append(generation)
                track(f"Running the {self.role}", len(generations), len(requests))
        return SideRun(generations, source.speculation_ran())
