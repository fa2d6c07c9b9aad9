"""The planted faults that need another target, another draft or a long text."""

from losscheck.faults import targets
from losscheck.faults.catalogue.fault import Fault

_BONUS = "only the bonus token, after a full acceptance, is wrong"

FAULTS = {
    "targets.state_not_rolled_back": Fault(
        "Rollback crops keys and values, and leaves the recurrent state",
        targets.state_not_rolled_back,
        "greedy[hybrid: long prompts]",
        options={"families": ["hybrid"]},
        cause="the recurrent state was not rolled back",
    ),
    "targets.snapshot_not_restored": Fault(
        "Through the stateful view, rollback cuts keys and values and keeps the last state",
        targets.snapshot_not_restored,
        "greedy[hybrid: long prompts]",
        options={"families": ["hybrid"], "greedy": True},
        cause="the recurrent state was not rolled back",
    ),
    "targets.tree_positions_in_a_row": Fault(
        "The nodes of a tree get successive positions, whatever their depth",
        targets.tree_positions_in_a_row,
        "greedy[greedy]",
        options={"greedy": True},
        cause="positions are 1 too high",
    ),
    "targets.ring_overwritten": Fault(
        "Rejected drafts overwrite the oldest slots of a sliding window",
        targets.ring_overwritten,
        "greedy[window: long prompts]",
        options={"families": ["window"]},
        cause="the sliding window had lost",
        needs=("with num_draft_tokens of 2 or more",),
    ),
    "targets.one_expert_for_blocks": Fault(
        "A pass over several tokens routes each to one expert",
        targets.one_expert_for_blocks,
        "greedy[moe: long prompts]",
        options={"families": ["moe"]},
        cause="wrong logits for the right token at the right position",
    ),
    "targets.positions_wrap": Fault(
        "Positions wrap at 4,096",
        targets.positions_wrap,
        "greedy[very long prompts]",
        cause="positions are 4,096 too low",
        needs=("past 4,096 tokens of prompt and output",),
    ),
    "targets.late_rows_shifted": Fault(
        "After 4,096 sampled tokens, drafts are verified against the wrong rows",
        targets.late_rows_shifted,
        "distribution[very long, sampled]",
        cause="only past 4,096 tokens of prompt and output",
    ),
    "targets.late_temperature_lost": Fault(
        "After 2,048 sampled tokens, the temperature is 1",
        targets.late_temperature_lost,
        "distribution[very long, sampled]",
        cause="only past 2,048 tokens of prompt and output",
    ),
    "targets.deep_bonus_untempered": Fault(
        "After all of its 8 drafts, the bonus token is drawn at a temperature of 1",
        targets.deep_bonus_untempered,
        "support[settings at every depth]",
        cause=_BONUS,
        needs=("with a temperature other than 1",),
    ),
    "targets.replayed_and_shifted": Fault(
        "After a snapshot is restored and replayed, the next round's positions are too high",
        targets.replayed_and_shifted,
        "greedy[greedy]",
        options={"greedy": True},
        cause="positions are 1 too high",
    ),
    "targets.head_bonus_from_previous_row": Fault(
        "After all 8 drafts of a head, the bonus token comes from the row before",
        targets.head_bonus_from_previous_row,
        "greedy[greedy]",
        cause=_BONUS,
    ),
    "targets.own_bonus_greedy": Fault(
        "After all 5 of its own guesses, a greedy bonus token comes from the row before",
        targets.own_bonus_greedy,
        "greedy[own drafts]",
        cause=_BONUS,
    ),
    "targets.own_bonus_sampled": Fault(
        "After all 5 of its own guesses, a sampled bonus token comes from the row before",
        targets.own_bonus_sampled,
        "support[own drafts, peaked]",
        cause=_BONUS,
    ),
    "targets.cut_to_the_draft": Fault(
        "The target's rows are cut to the draft's smaller vocabulary",
        targets.cut_to_the_draft,
        "greedy[smaller draft, greedy]",
        options={"smaller_draft": True},
        cause="the tokens that the draft lacks are never emitted",
        needs=("with a draft that lacks some of the target's tokens",),
    ),
}
