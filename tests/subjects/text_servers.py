"""Stand-ins for the servers that take only text, modelled on their real replies."""

import json
from dataclasses import dataclass

from tests.subjects.stand_in import StandIn
from tests.subjects.toy_language import EOS

_OLLAMA_DEFAULTS = {"temperature": 0.8, "top_k": 40, "top_p": 0.9, "repeat_penalty": 1.1}
_TRANSFORMERS_FIELDS = {"model", "prompt", "max_tokens", "temperature", "top_p", "seed", "stop"}


@dataclass
class Ollama(StandIn):
    dialect: str = "ollama"
    models: tuple[str, ...] = ("toy:latest",)

    def card(self, name):
        return {"id": name, "owned_by": "library"}

    def get(self, path):
        if path == "/api/ps":
            return 200, {"models": [{"name": self.models[0], "context_length": 256}]}
        return (200, {"version": "0.24.0"}) if path == "/api/version" else super().get(path)

    def post(self, path, body):
        if path != "/api/generate":
            return 404, "404 page not found"
        if "prompt" not in body:
            return 200, {"response": "", "done": True, "done_reason": "load"}
        self.requests.append((path, body))
        asked = _OLLAMA_DEFAULTS | body["options"] | {"max_tokens": body["options"]["num_predict"]}
        chat = {"messages": [{"content": body["prompt"]}]}
        prompt = self.prompt(body if body.get("raw") else chat)
        tokens, text, reason = self.decode(prompt, asked)
        shown = [token for token in tokens if token != EOS]
        listed = self.reply("/completion", {"n_probs": 20}, prompt, shown, text, reason, 0)
        count = body.get("top_logprobs", 0)
        entries = [
            entry | {"top_logprobs": entry["top_logprobs"][:count] or None}
            for entry in listed["completion_probabilities"]
        ]
        output = {"response": text} | ({"logprobs": entries} if body.get("logprobs") else {})
        end = {"done": True, "done_reason": reason, "prompt_eval_count": len(prompt)}
        end["eval_count"] = len(tokens)
        if body.get("stream", True):
            lines = [output | {"done": False}, {"response": ""} | end]
            return 200, "".join(json.dumps(line) + "\n" for line in lines)
        return 200, output | end


@dataclass
class MlxLm(StandIn):
    dialect: str = "mlx-lm"
    models: tuple[str, ...] = ("other/model", "/models/served")

    def card(self, name):
        return {"id": name, "object": "model"}

    def get(self, path):
        return (200, {"status": "ok"}) if path == "/health" else super().get(path)

    def post(self, path, body):
        if not isinstance(body.get("logprobs", False), bool):
            return 400, {"error": "logprobs must be of type bool"}
        if not isinstance(body.get("prompt"), str):
            return 404, {"error": "text input must be of type `str`"}
        self.requests.append((path, body))
        prompt = self.prompt(body)
        tokens, text, reason = self.decode(prompt, {"temperature": 0} | body)
        listed = self.reply("/completion", {"n_probs": 1}, prompt, tokens, text, reason, 0)
        pairs = zip(tokens, listed["completion_probabilities"], strict=True)
        entries = [{"id": token, "logprob": entry["logprob"]} for token, entry in pairs]
        choice = {"index": 0, "text": text, "finish_reason": reason}
        return 200, {
            "system_fingerprint": "0.32.2-0.32.5-macOS-15.5-arm64-arm-64bit-applegpu_g16s",
            "choices": [
                choice | ({"logprobs": {"content": entries}} if "logprobs" in body else {})
            ],
            "usage": {"prompt_tokens": len(prompt), "completion_tokens": len(tokens)},
        }


@dataclass
class TransformersServe(StandIn):
    dialect: str = "transformers"
    do_sample: bool = True  # in the model's generation config; no temperature switches it on

    def card(self, name):
        return {"id": name, "owned_by": "someone", "status": {"value": "loaded"}}

    def get(self, path):
        return (
            (200, {"paths": {"/load_model": {}}}) if path == "/openapi.json" else super().get(path)
        )

    def post(self, path, body):
        if unexpected := body.keys() - {*_TRANSFORMERS_FIELDS, "generation_config"}:
            return 422, {"detail": f"Unexpected fields in the request: {unexpected}"}
        asked = {"top_k": 50} | json.loads(body.get("generation_config", "{}")) | body
        return super().post(path, asked | ({} if self.do_sample else {"temperature": 0}))
