"""From a batch of lines to its totals, by the model's logits or by top logprobs."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from losscheck.errors import UsageError
from losscheck.judges.logprobs import values
from losscheck.judges.logprobs.ranking import record_model_ranks
from losscheck.judges.logprobs.verdicts import logprob_findings
from losscheck.judges.rounding import Allowance
from losscheck.judges.sampled.bets import Trail, count_filtered_out, score_block
from losscheck.judges.sampled.blocks import JudgeModels, ScoredBlock, scored_blocks
from losscheck.judges.sampled.config import SUSPICION, JudgeConfig
from losscheck.judges.sampled.distributions import TargetDistributions, distributions_of, filters
from losscheck.judges.sampled.duplicates import Chances, log_odds
from losscheck.judges.sampled.lines import SHARED_SEED, UNLISTED, Line, listings
from losscheck.judges.sampled.listed import READINGS, score_listed
from losscheck.judges.sums import Example
from losscheck.judges.totals import CandidateTotals, Duplicates, SampledTotals, Totals, Trust
from losscheck.transcript import Generation

# An honest line n repeats an earlier one of probability under this / n^2 about once in a thousand
# transcripts, and all that follows is that repeated prefixes are left out.
_COINCIDENCE = 1e-4
_BOUNDED_DUPLICATES = 4  # in a batch


class Scoring:
    def __init__(self, config: JudgeConfig, allowance: Allowance) -> None:
        self.config, self.allowance, self.totals = config, allowance, Totals()
        self._trails: dict[str, Trail] = defaultdict(Trail)
        self._misfits = values.Misfits()
        # By the candidates that share them, since most settings do not tell the orders apart.
        self._sums: dict[tuple[Trust, tuple[str, ...]], CandidateTotals] = defaultdict(
            CandidateTotals
        )

    def by_model(self, chances: Chances, lines: list[Line], try_other_starts: bool) -> None:
        models = chances.models
        prompts = [line.echo for line in lines if line.echo]
        wanted = [line for line in (*lines, *prompts) if self._worth_scoring(line)]
        for block in scored_blocks(models, wanted):
            self._settle(block)
        for (trust, names), sums in self._sums.items():
            self.totals.sampled[trust].add(SampledTotals(candidates=dict.fromkeys(names, sums)))
        for line in lines:
            if line.counted and line.tokens:
                self._count(line)
        values.record_displacements(self.totals.displaced, self._misfits)
        if self._misfits.first and try_other_starts:
            self._try_other_starts(models, self._misfits.first[0])
        trail = self._trails[self.config.distributions[0]]
        self._count_copies(lines, trail)
        self._weigh_duplicates(chances, lines, trail)

    def by_listing(self, line: Line, lister: Generation, width: int) -> None:
        """`lister` holds the line's top logprobs, of which `width` are usable."""
        if not (line.counted and line.tokens):
            return
        tokens, lists = listings(lister)
        if tokens[: len(line.tokens)] != line.tokens[: len(tokens)]:
            raise UsageError(f"the reference for generation {line.number + 1} has other tokens")
        shaped = line.settings.temperature != 1 or filters(line.settings)
        found = SampledTotals(candidates_differ=int(shaped))
        for reading in READINGS:
            sums, trail = score_listed(line, lists, width, reading, self.allowance)
            found.candidates[reading] = sums
        if not any(sums.positions for sums in found.candidates.values()):
            self.totals.skipped[UNLISTED] += 1
            return
        self.totals.sampled[line.trust].add(found)
        self._count(line)
        self._count_copies([line], trail)

    def _count(self, line: Line) -> None:
        stated = {line.settings.order: 1} if line.states_order else {}
        self.totals.sampled[line.trust].add(SampledTotals(lines=1, stated_orders=stated))

    def _worth_scoring(self, line: Line) -> bool:
        reports = values.reports_values(line) or line.generation.ranks
        return bool(line.tokens and (line.counted or reports or self._only_support(line)))

    def _only_support(self, line: Line) -> bool:
        """In float32 an impossible token is proof, even on a line that is no fresh draw."""
        return line.skip_reason == SHARED_SEED and self.config.exact and filters(line.settings)

    def _settle(self, block: ScoredBlock) -> None:
        line, groups = block.places[0][0], self._distributions(block)
        self.totals.sampled[line.trust].candidates_differ += len(groups) > 1
        for names, distributions in groups.items():
            sums = self._sums[line.trust, names]
            if line.counted:
                sums.add(score_block(distributions, self._trails[names[0]], self.config.router))
            elif self._only_support(line):
                count_filtered_out(found := CandidateTotals(), distributions)
                sums.add(found)
        lines = {id(line): line for line, _ in block.places}.values()
        if any(map(values.reports_values, lines)):
            values.record_values(self.totals, _by_name(groups), self._misfits)
        if any(line.generation.ranks for line in lines):
            record_model_ranks(self.totals.ranks, next(iter(groups.values())))

    def _distributions(self, block: ScoredBlock) -> dict[tuple[str, ...], TargetDistributions]:
        groups = block.places[0][0].orders(self.config.distributions)
        return {
            tuple(names): distributions_of(block, order, self.allowance)
            for order, names in groups.items()
        }

    def _try_other_starts(self, models: JudgeModels, line: Line) -> None:
        """See whether a BOS token explains a line whose logprobs fit no convention."""
        self.totals.displaced.starts_tried += 1
        bos = getattr(models.target.config, "bos_token_id", None)
        for prompt in values.other_starts(line, bos):
            trial = Totals()
            try:
                for block in scored_blocks(models, [replace(line, prompt=prompt)]):
                    by_name = _by_name(self._distributions(block))
                    values.record_values(trial, by_name, values.Misfits())
            except UsageError:  # the longer prompt does not fit, or the BOS is no token
                continue
            verdicts = {finding.verdict for finding in logprob_findings(trial, self.config)}
            self.totals.displaced.other_start += len(line.tokens) > 3 and verdicts == {"pass"}

    def _count_copies(self, lines: Iterable[Line], trail: Trail) -> None:
        for line in lines:
            chance = trail.log_chances.get(line.number, 0.0)
            if line.duplicate and chance < math.log(_COINCIDENCE / (line.number + 1) ** 2):
                self.totals.improbable_duplicates += 1

    def _weigh_duplicates(self, chances: Chances, lines: Iterable[Line], trail: Trail) -> None:
        """The bound takes a forward pass, so it is sought only where the ids' own chance is low."""
        latest = {line.repeats.first: line for line in lines if line.repeats}.values()
        hoped = [(log_odds(line, trail.log_chances[line.number]), line) for line in latest]
        for most, line in sorted(hoped, key=lambda pair: -pair[0])[:_BOUNDED_DUPLICATES]:
            if line.repeats and most > max(SUSPICION, self.totals.duplicates.log_odds):
                first, draws, same = line.repeats
                text = (
                    f"{same + 1:,} of {draws + 1:,} separate draws for one prompt gave the same "
                    f"output, from generation {first + 1} to generation {line.number + 1}"
                )
                example = Example(line=line.number, index=0, text=text)
                odds = log_odds(line, chances.log_at_most(line))
                self.totals.duplicates.add(Duplicates(odds, example))


def _by_name(groups: dict[tuple[str, ...], TargetDistributions]) -> dict[str, TargetDistributions]:
    return {name: distributions for names, distributions in groups.items() for name in names}
