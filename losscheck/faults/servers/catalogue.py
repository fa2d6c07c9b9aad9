"""Each planted fault of a server, the scenario that must catch it, and what it must be told."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass

from losscheck.faults.servers import caches, outputs, sampling, scheduling
from losscheck.probes import Probe
from losscheck.reference.engine import Parts, serve


@dataclass(frozen=True)
class ServerFault:
    mechanism: str
    parts: Parts
    caught_by: str  # one finding that must show it; others may too
    triggers: tuple[str, ...] = ()  # all that the finding names, each after "only"
    verdict: str = "fail"
    family: str = "attention"

    def serve(self, probe: Probe) -> AbstractContextManager[str]:
        """The URL of the engine with this fault, and with a draft. `probe` is of its family."""
        return serve(probe.paths["target"], probe.paths["draft"], parts=self.parts)


_CACHE = "with the prefix cache"
_MIXED = (
    "with 2 or more requests at once",
    "when requests that run together differ in their settings",
)
_SMALL_CACHE = 520  # blocks: one context, and a little

SERVER_FAULTS: Mapping[str, ServerFault] = {
    "omitted_temperature_is_greedy": ServerFault(
        "An omitted temperature becomes greedy beside a top_k",
        Parts(api=sampling.OmittedTemperatureIsGreedy),
        "distribution[without temperature]",
        ("when temperature is left out", "with top_k"),
    ),
    "temperature_off": ServerFault(
        "The temperature is 3% too high", Parts(api=sampling.TemperatureOff), "distribution[plain]"
    ),
    "penalties_never_applied": ServerFault(
        "Penalties are accepted and never applied",
        Parts(sampler=sampling.PenaltiesNeverApplied),
        "greedy[repetition_penalty]",
        ("with repetition_penalty",),
    ),
    "penalties_miss_drafts": ServerFault(
        "In verification, a penalty does not count the drafts before a token",
        Parts(sampler=sampling.PenaltiesMissDrafts),
        "greedy[presence_penalty]",
        ("with presence_penalty",),
    ),
    "temperature_lost_in_verification": ServerFault(
        "Drafts are verified at temperature 1",
        Parts(sampler=sampling.TemperatureLostInVerification),
        "distribution[temperature]",
        ("with a temperature other than 1",),
    ),
    "first_draft_unverified": ServerFault(
        "The first draft is never verified",
        Parts(sampler=sampling.FirstDraftUnverified),
        "greedy[greedy]",
    ),
    "seed_ignored": ServerFault(
        "A request's seed is ignored",
        Parts(sampler=sampling.SeedIgnored),
        "seeding[seeds]",
        verdict="warning",
    ),
    "unseeded_repeat": ServerFault(
        "Unseeded requests repeat one stream",
        Parts(sampler=sampling.UnseededRepeat),
        "seeding[seeds]",
    ),
    "choices_share_a_stream": ServerFault(
        "The choices of a seeded request share one stream",
        Parts(sampler=sampling.ChoicesShareAStream),
        "distribution[several choices]",
        ("with n above 1", "with a seed"),
    ),
    "mask_keeps_block_start": ServerFault(
        "A grammar's mask keeps its state from the start of the block",
        Parts(sampler=sampling.MaskKeepsBlockStart),
        "support[grammar of a pattern]",
        ("with a grammar",),
    ),
    "grammar_misses_first_step": ServerFault(
        "A grammar is not advanced in the step where it begins",
        Parts(sampler=sampling.GrammarMissesFirstStep),
        "support[grammar of choices]",
        ("with a grammar",),
    ),
    "top_k_of_another_row": ServerFault(
        "A row's top_k is read at another row's index",
        Parts(scheduler=scheduling.TopKOfAnotherRow),
        "support[unseeded batch]",
        (*_MIXED, "with top_k"),
    ),
    "first_sampler_kept": ServerFault(
        "A batch keeps its first request's sampler",
        Parts(scheduler=scheduling.FirstSamplerKept),
        "support[unseeded batch]",
        _MIXED,
    ),
    "greedy_row_divided_by_zero": ServerFault(
        "A greedy row beside a sampled one is divided by zero",
        Parts(scheduler=scheduling.GreedyRowDividedByZero),
        "greedy[mixed batch]",
        (*_MIXED, "with greedy requests"),
    ),
    "eight_rows_of_tables": ServerFault(
        "Rows past the eighth read a block of another row",
        Parts(scheduler=scheduling.EightRowsOfTables),
        "greedy[greedy]",
        ("with 9 or more requests at once",),
    ),
    "token_repeated_after_preemption": ServerFault(
        "A token in flight is repeated after preemption",
        Parts(scheduler=scheduling.TokenRepeatedAfterPreemption, blocks=_SMALL_CACHE),
        "greedy[pressure]",
        ("when the server preempts requests",),
    ),
    "cancelled_slot_not_cleared": ServerFault(
        "A cancelled request's cache entries pass to the next request",
        Parts(scheduler=scheduling.CancelledSlotNotCleared),
        "greedy[mixed batch]",
        ("beside cancelled requests",),
    ),
    "old_drafts_at_the_limit": ServerFault(
        "Near the context limit the drafter is skipped, and its old drafts are reused",
        Parts(
            sampler=scheduling.OldDraftsAtTheLimit, context=scheduling.OldDraftsAtTheLimit.context
        ),
        "distribution[context limit]",
        ("near the context limit",),
    ),
    "block_charged_first": ServerFault(
        "A block is charged to the budget before it is emitted, so replies come short",
        Parts(scheduler=outputs.BlockChargedFirst),
        "length[budgets]",
    ),
    "stop_only_at_block_end": ServerFault(
        "Only a block's last token is tested for the EOS or a stop",
        Parts(scheduler=outputs.StopOnlyAtBlockEnd),
        "stopping[eos]",
    ),
    "ids_run_past_the_stop": ServerFault(
        "Text is cut at a stop string, and ids are not",
        Parts(scheduler=outputs.IdsRunPastTheStop),
        "stopping[stop strings]",
        ("with stop strings",),
    ),
    "eos_leaves_a_mark": ServerFault(
        "The EOS is decoded as a replacement character",
        Parts(scheduler=outputs.EosLeavesAMark),
        "stopping[eos]",
    ),
    "last_character_held_back": ServerFault(
        "The text lacks its last character, though the ids are whole",
        Parts(api=outputs.LastCharacterHeldBack),
        "stopping[greedy]",
    ),
    "speculated_logprobs_zero": ServerFault(
        "Speculated tokens report a logprob of 0.0",
        Parts(scheduler=outputs.SpeculatedLogprobsZero),
        "logprobs[logprobs]",
    ),
    "alternatives_capped": ServerFault(
        "No more than two top logprobs are listed",
        Parts(sampler=outputs.AlternativesCapped),
        "logprobs[prompt logprobs]",
    ),
    "zero_alternatives_taken_for_unset": ServerFault(
        "A request for no top logprobs gets one",
        Parts(sampler=outputs.ZeroAlternativesTakenForUnset),
        "logprobs[logprobs]",
        verdict="warning",
    ),
    "stream_drops_a_token": ServerFault(
        "A streamed chunk of a whole block loses its first token",
        Parts(api=outputs.StreamDropsAToken),
        "greedy[streaming]",
        ("when the reply is streamed",),
    ),
    "key_ignores_parent": ServerFault(
        "A cached block's hash ignores the blocks before it",
        Parts(pool=caches.KeyIgnoresParent),
        "logprobs[spliced prefixes]",
        (_CACHE,),
    ),
    "partial_match_reused": ServerFault(
        "A cached block that matches only in part is reused",
        Parts(pool=caches.PartialMatchReused),
        "greedy[shared prefixes]",
        (_CACHE,),
    ),
    "evicted_block_stays_listed": ServerFault(
        "An evicted block stays in the prefix cache's index",
        Parts(pool=caches.EvictedBlockStaysListed),
        "greedy[evicted prefixes]",
        (_CACHE,),
    ),
    "rejected_drafts_published": ServerFault(
        "Cached entries that were written during decoding hold rejected drafts",
        Parts(scheduler=caches.RejectedDraftsPublished),
        "greedy[conversations]",
        (_CACHE,),
    ),
    "choices_share_a_tail": ServerFault(
        "The choices of a request share the prompt's last block",
        Parts(scheduler=caches.ChoicesShareATail),
        "support[several choices]",
        ("with n above 1",),
    ),
    "cached_prompt_logprobs_unwritten": ServerFault(
        "Prompt logprobs are never written for cached positions",
        Parts(scheduler=caches.CachedPromptLogprobsUnwritten),
        "logprobs[cached prompt logprobs]",
        (_CACHE,),
    ),
    "cached_prompt_logprobs_left_out": ServerFault(
        "The list of prompt logprobs lacks the cached positions",
        Parts(scheduler=caches.CachedPromptLogprobsLeftOut),
        "logprobs[cached prompt logprobs]",
        (_CACHE,),
    ),
    "first_chunk_lost": ServerFault(
        "Output turns to junk after the first prefill chunk",
        Parts(scheduler=caches.FirstChunkLost),
        "greedy[prompt lengths]",
        ("past 2,048 prompt tokens",),
    ),
    "positions_wrap": ServerFault(
        "Positions start again after 1,024",
        Parts(model=caches.PositionsWrap),
        "greedy[output lengths]",
        ("past about 1,024 tokens of prompt and output together",),
    ),
    "window_one_short": ServerFault(
        "A sliding window is one token short",
        Parts(model=caches.WindowOneShort),
        "greedy[prompt lengths]",
        ("past about 128 tokens of prompt and output together",),
        family="window",
    ),
    "state_not_rolled_back": ServerFault(
        "Rollback crops keys and values, and leaves a recurrent state alone",
        Parts(scheduler=caches.StateNotRolledBack),
        "greedy[greedy]",
        family="hybrid",
    ),
}
