"""Which code is mutated, and through which subject each function is seen."""

from collections.abc import Mapping

PARTS = {
    "sample": "sampler",
    "verify": "verifier",
    "verify_block": "verifier",
    "verify_sample_and_match": "verifier",
    "verify_tree_with_replacement": "verifier",
    "verify_tree_without_replacement": "verifier",
    "decode_batch": "decoder",
    "engine": "engine",
}
OTHERS = "*"  # every function of a file that is not named, and the code between them


def _all(subject: str | None, names: str) -> dict[str, str | None]:
    return dict.fromkeys(names.split(), subject)


# By file of `losscheck/`, then by function. None leaves out what no subject's output depends on:
# checks of arguments, statistics, and the steps of other decoders and families.
SCOPE: Mapping[str, Mapping[str, str | None]] = {
    "reference/sampling.py": {OTHERS: "sample"},
    "settings.py": {
        **_all("sample", "kth_largest _tempered _at_least _nucleus_edge greedy"),
        **_all("decode_batch", "process_logits _biased _penalised counted scaled lowered"),
        **_all("decode_batch", "_counts penalised ends"),
    },
    "reference/verifiers.py": {
        OTHERS: "verify",
        "verify_sample_and_match": "verify_sample_and_match",
        **_all("verify_block", "verify_block point_mass"),
        "require_shapes": None,
    },
    "reference/trees.py": {
        **_all("verify_tree_with_replacement", "verify_tree_with_replacement walk node_depths"),
        **_all("verify_tree_without_replacement", "verify_tree_without_replacement proposal"),
    },
    "reference/loop.py": {
        OTHERS: "decode_batch",
        **_all(None, "_overlaps _checked _require_counts _pair"),
    },
    "reference/cache.py": {OTHERS: "decode_batch"},
    "reference/drafters.py": {OTHERS: "decode_batch", **_all(None, "_continuation no_drafts")},
    "reference/decoders.py": {"_run": "decode_batch"},
    "reference/engine/api.py": {OTHERS: "engine", **_all(None, "work close page parse reply")},
    "reference/engine/blocks.py": {OTHERS: "engine"},
    "reference/engine/model.py": {OTHERS: "engine", **_all(None, "recurrent _gelu rounded")},
    "reference/engine/requests.py": _all("engine", "prompt_ids end_ids tokens length spelling"),
    "reference/engine/sampler.py": {OTHERS: "engine"},
    "reference/engine/scheduler.py": {OTHERS: "engine"},
}


def subject_of(file: str, function: str) -> str | None:
    return SCOPE[file].get(function, SCOPE[file].get(OTHERS))
