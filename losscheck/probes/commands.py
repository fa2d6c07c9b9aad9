"""The command that serves a probe on each engine."""

import json
import shlex

from losscheck.probes.folder import Probe


def serving_commands(probe: Probe) -> dict[str, str]:
    """Lines for a shell, under a title for each."""
    path = {name: shlex.quote(str(place)) for name, place in probe.paths.items()}

    def speculation(method: str, model: str | None = None) -> str:
        named = {"model": str(probe.paths[model])} if model else {}
        config = json.dumps({"method": method, **named, "num_speculative_tokens": 3})
        return f"{vllm} --speculative-config {shlex.quote(config)}"

    vllm = f"vllm serve {path['target']} --host 127.0.0.1"
    sglang = f"python -m sglang.launch_server --model-path {path['target']}"
    llama = f"llama-server -m {path['target_gguf']} -c {probe.context_length} --cache-ram 1"
    mlx = f"mlx_lm.server --model {path['target']}"
    commands = {
        "vLLM": vllm,
        "vLLM, with the draft": speculation("draft_model", "draft"),
        "SGLang": sglang,
        "SGLang, with the draft": f"{sglang} --speculative-algorithm STANDALONE "
        f"--speculative-draft-model-path {path['draft']}",
        "llama.cpp": llama,
        "llama.cpp, with the draft": f"{llama} -md {path['draft_gguf']} --spec-type draft-simple",
        "Ollama": f"ollama create losscheck-probe -f {path['modelfile']}",
        "mlx-lm": mlx,
        "mlx-lm, with the draft": f"{mlx} --draft-model {path['draft']}",
    }
    if probe.family == "hybrid":
        commands |= {
            "vLLM, with the MTP head": speculation("mtp"),
            "SGLang, with the MTP head": f"{sglang} --speculative-algorithm NEXTN",
            "llama.cpp, with the MTP head": f"llama-server -m {path['mtp_gguf']} "
            f"-c {probe.context_length} --cache-ram 1 --spec-type draft-mtp",
        }
        del commands["mlx-lm"], commands["mlx-lm, with the draft"]  # it lacks qwen3_5_text
    if probe.family == "eagle3":
        commands |= {
            "vLLM, with the EAGLE-3 head": speculation("eagle3", "eagle3"),
            "SGLang, with the EAGLE-3 head": f"{sglang} --speculative-algorithm EAGLE3 "
            f"--speculative-draft-model-path {path['eagle3']}",
        }
    return commands
