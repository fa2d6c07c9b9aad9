"""Repairs of vLLM 0.32.0 on a CPU. docs/engines.md describes each fault."""

from collections.abc import Callable, Collection

import torch


def repair_slots() -> None:
    """The CPU's stand-in for the slot kernel takes other arguments than its callers give."""
    from vllm.utils import cpu_triton_utils

    def map_slots(_tokens, _limit, starts, positions, table, _stride, slots, block_size, *_rest):
        torch.ops._C.compute_slot_mapping_kernel_impl(starts, positions, table, slots, block_size)

    cpu_triton_utils._compute_slot_mapping_kernel_impl = map_slots


def repair_expand() -> None:
    """Each request's setting is spread over its drafts in a copy, which is then thrown away."""
    from vllm.utils import cpu_triton_utils

    def expand(by_token, by_request, ends, old, new, *_rest, **_constants):
        counts = ends.diff(prepend=ends.new_zeros(1))
        by_token.copy_(by_request.masked_fill(by_request == old, new).repeat_interleave(counts))

    cpu_triton_utils._expand_kernel_impl = expand


def repair_top_k() -> None:
    """A step without drafts takes the largest of no values of top_k."""
    from vllm.v1.sample.ops import topk_topp_sampler

    mask = topk_topp_sampler.apply_top_k_only
    topk_topp_sampler.apply_top_k_only = lambda rows, k: mask(rows, k) if len(rows) else rows


def repair_offset() -> None:
    """A seeded request in mid-prefill has its generator wound back in a way that only CUDA has."""
    from vllm.v1.worker.cpu_model_runner import CPUModelRunner

    sample, keep_books = CPUModelRunner._sample, CPUModelRunner._bookkeeping_sync

    def sample_and_wind_back(runner, *arguments):
        in_prefill = runner.discard_request_mask.np
        generators = runner.input_batch.generators
        states = {row: each.get_state() for row, each in generators.items() if in_prefill[row]}
        output = sample(runner, *arguments)
        for row, state in states.items():
            generators[row].set_state(state)
        return output

    def keep_books_without_generators(runner, *arguments):
        batch = runner.input_batch
        generators, batch.generators = batch.generators, {}
        try:
            return keep_books(runner, *arguments)
        finally:
            batch.generators = generators

    CPUModelRunner._sample = sample_and_wind_back
    CPUModelRunner._bookkeeping_sync = keep_books_without_generators


def repair_convolution() -> None:
    """A recurrent layer's past inputs are misplaced after a block with fewer drafts than usual."""
    from vllm import _custom_ops
    from vllm.model_executor.layers.mamba.ops.cpu import gdn_attention

    def verify(layer, batch, inputs, b, a, histories, states, width, _room):
        rows = batch.num_spec_decodes
        slots = batch.spec_state_indices_tensor[:rows].int().contiguous()
        accepted = batch.num_accepted_tokens[:rows].int()
        edges = batch.spec_query_start_loc[: rows + 1].int()
        taps = gdn_attention._unpacked_conv_weight(layer).float()
        blocks, filtered = inputs.split(edges.diff().tolist()), []
        for block, slot, kept in zip(blocks, slots[:, 0], accepted, strict=True):
            seen = torch.hstack([histories[slot].narrow(1, kept - 1, width - 1), block.T])
            histories[slot, :, : seen.shape[1] - 1] = seen[:, 1:]
            filtered.append(torch.einsum("ctw,cw->tc", seen.float().unfold(1, width, 1), taps))
        activated = torch.nn.functional.silu(torch.vstack(filtered)).to(inputs.dtype)
        qkv = (each[0] for each in layer.rearrange_mixed_qkv(activated))
        return _custom_ops.fused_sigmoid_gating_delta_rule_update_spec_cpu(
            layer.A_log, layer.dt_bias, *qkv, a, b, states, slots, accepted, edges, True
        )

    gdn_attention._spec_forward = verify


def repair_min_tokens() -> None:
    """The bonus token's row bans EOS by the output's length before the drafts were accepted."""
    from vllm.v1.sample.logits_processor.builtin import MinTokensLogitsProcessor
    from vllm.v1.sample.rejection_sampler import RejectionSampler

    verify, ban = RejectionSampler.forward, MinTokensLogitsProcessor.apply
    drafts: dict[int, int] = {}

    def verify_and_count(sampler, metadata, *arguments):
        drafts.update(enumerate(metadata.num_draft_tokens))
        try:
            return verify(sampler, metadata, *arguments)
        finally:
            drafts.clear()

    def ban_if_still_short(processor, logits):
        free = [
            row
            for row, (least, output, *_) in processor.min_toks.items()
            if len(output) + drafts.get(row, 0) >= least
        ]
        unbanned = logits[free]
        logits = ban(processor, logits)
        logits[free] = unbanned
        return logits

    RejectionSampler.forward = verify_and_count
    MinTokensLogitsProcessor.apply = ban_if_still_short


REPAIRS: dict[str, Callable[[], None]] = {
    "slots": repair_slots,
    "expand": repair_expand,
    "top_k": repair_top_k,
    "offset": repair_offset,
    "convolution": repair_convolution,
    "min_tokens": repair_min_tokens,
}


def repair_all_but(faults: Collection[str]) -> None:
    if unknown := set(faults) - set(REPAIRS):
        raise SystemExit(f"VLLM_FAULTS names {sorted(unknown)}. The faults are {list(REPAIRS)}.")
    for name, repair in REPAIRS.items():
        if name not in faults:
            repair()
