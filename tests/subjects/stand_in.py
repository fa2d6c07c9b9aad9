"""An OpenAI-compatible server on loopback, in any dialect, honest unless told otherwise."""

import json
import threading
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np

from losscheck.models.toy import exact_logits
from tests.subjects.stand_in_parts import as_events, as_one, distribution
from tests.subjects.toy_language import BOS, DRAFT, EOS, PIECES, TOY, tokenizer

OWNERS = {"vllm": "vllm", "sglang": "sglang", "llama.cpp": "llamacpp", "generic": "someone"}
ROUTES = ("/v1/completions", "/v1/chat/completions", "/completion")
TEXTS = [piece.replace("Ġ", " ") for piece in PIECES]


@dataclass
class StandIn:
    dialect: str = "vllm"
    routes: tuple[str, ...] = ROUTES
    defaults: dict = field(default_factory=dict)  # for settings that a request leaves out
    forced: dict = field(default_factory=dict)  # whatever the request says
    ignores: tuple[str, ...] = ()
    forgets: tuple[str, ...] = ()  # settings that it applies to the first token only
    refuses: tuple[str, ...] = ()  # "ids" stands for a prompt of token ids
    key: str | None = None
    adds_bos: bool = False
    preamble: str = ""  # what its chat template adds to the reference's
    hides_eos: bool = False
    speculation: str | None = None  # "on", or "idle" where it only claims to
    distribution: Callable | None = (
        None  # what it really draws from, given the target's and draft's distributions
    )
    plain_for_logprobs: bool = False  # whether asking for logprobs turns `distribution` off
    report: Callable = lambda logprobs, index: logprobs  # the logprobs that it really reports
    overrun: int = 0  # tokens kept beyond a stop string
    trouble: Callable = lambda number, tokens: None  # a (status, headers) in place of a reply
    requests: list = field(default_factory=list)
    drafted: int = 0
    drafts_if: Callable = lambda asked: True
    models: tuple[str, ...] = ("served-toy",)
    context: int | None = None
    ends: tuple[int, ...] = (EOS,)

    def get(self, path):
        if path == "/v1/models":
            return 200, {"data": [self.card(name) for name in self.models]}
        if (self.dialect, path) == ("llama.cpp", "/props") and self.context:
            return 200, {"default_generation_settings": {"n_ctx": self.context}, "total_slots": 4}
        if (self.dialect, path) == ("llama.cpp", "/metrics"):  # with a drafter or without
            return 200, f"llamacpp:spec_decode_num_draft_tokens_total {self.drafted}\n"
        if (self.dialect, path) == ("vllm", "/metrics"):
            counter = f'vllm:spec_decode_num_draft_tokens_total{{engine="0"}} {self.drafted}.0\n'
            created = 'vllm:spec_decode_num_draft_tokens_created{engine="0"} 1.7e+09\n'
            return 200, "vllm:num_requests_running 0.0\n" + (counter + created) * bool(
                self.speculation
            )
        if (self.dialect, path) == ("llama.cpp", "/slots"):
            return 200, [{"id": 0, "speculative": bool(self.speculation)}]
        if (self.dialect, path) == ("sglang", "/server_info"):
            return 200, {"speculative_algorithm": self.speculation and "EAGLE"}
        return 404, {"detail": "Not Found"}

    def card(self, name):
        limit = {"max_model_len": self.context} if self.dialect in ("vllm", "sglang") else {}
        return {"id": name, "owned_by": OWNERS[self.dialect]} | limit

    def post(self, path, body):
        if path == "/tokenize" and self.dialect != "generic":
            return 200, {"tokens": self.prompt({"prompt": body.get("prompt") or body["content"]})}
        if path not in self.routes or (path == "/completion" and self.dialect != "llama.cpp"):
            return 404, {"detail": "Not Found"}
        self.requests.append((path, body))
        number = len(self.requests)
        for name in self.refuses:
            if name in body or (name == "ids" and isinstance(body.get("prompt"), list)):
                what = "prompt must be a string" if name == "ids" else f"unknown field {name}"
                return 400, {"error": {"message": what}}
        asked = self.defaults | {k: v for k, v in body.items() if k not in self.ignores}
        asked |= self.forced
        if asked.get("repeat_last_n", 0) < 0:
            return 400, {"error": {"message": "repeat_last_n must be 0 or more"}}
        if self.context and len(self.prompt(asked)) >= self.context:
            return 400, {"error": {"message": f"the maximum context length is {self.context}"}}
        seed, replies = asked.get("seed"), []
        for index in range(asked.get("n", 1)):
            own = asked | {"seed": None if seed is None else seed + index}
            status, reply, *headers = self.answer(path, own, number)
            if headers:  # trouble
                return status, reply, *headers
            replies.append(reply)
        if "choices" in reply:
            for index, each in enumerate(replies):
                each["choices"][0]["index"] = index
        else:
            replies = [each | {"index": index} for index, each in enumerate(replies)]
        return 200, as_events(replies) if asked.get("stream") else as_one(replies)

    def answer(self, path, asked, number):
        prompt = self.prompt(asked)
        tokens, text, reason = self.decode(prompt, asked)
        if problem := self.trouble(number, tokens):
            return problem[0], {"error": {"message": "something broke"}}, problem[1]
        drafted = len(tokens) - 1 if self.speculation == "on" and self.drafts_if(asked) else 0
        self.drafted += drafted
        if self.hides_eos and tokens[-1] == EOS:
            tokens = tokens[:-1]
        return 200, self.reply(path, asked, prompt, tokens, text, reason, drafted)

    def prompt(self, asked):
        prompt = asked.get("prompt")
        if "messages" in asked:
            prompt = f"{self.preamble}user {asked['messages'][0]['content']} bot"
        if isinstance(prompt, list):
            return prompt
        return [BOS] * self.adds_bos + tokenizer().encode(prompt)

    def decode(self, prompt, asked):
        rng = np.random.default_rng(asked.get("seed"))
        budget, tokens, text = asked.get("max_tokens", asked.get("n_predict", 16)), [], ""
        late = self.overrun
        takes_ends = self.dialect != "llama.cpp"
        ends = [*self.ends, *(asked.get("stop_token_ids", ()) if takes_ends else ())]
        if self.context:
            budget = min(budget, self.context - len(prompt))
        while len(tokens) < budget:
            if tokens and asked.get("temperature") != 0:
                asked = {name: value for name, value in asked.items() if name not in self.forgets}
            distributions = (
                distribution(
                    self.dialect,
                    exact_logits(t, [prompt + tokens])[0, -1],
                    asked,
                    (prompt, tokens),
                    ends if takes_ends else (),
                )
                for t in (TOY, DRAFT)
            )
            plain = not self.distribution or (self.plain_for_logprobs and "logprobs" in asked)
            p = next(distributions) if plain else self.distribution(*distributions)
            tokens.append(int(rng.choice(len(p), p=p)))
            text += TEXTS[tokens[-1]] if tokens[-1] > EOS else ""
            stop = next((stop for stop in asked.get("stop", ()) if stop in text), None)
            if tokens[-1] in ends or (stop and (late := late - 1) < 0):
                return tokens, text.partition(stop)[0] if stop else text, "stop"
        return tokens, text, "length"

    def reply(self, path, asked, prompt, tokens, text, reason, drafted):
        logits = exact_logits(TOY, [prompt + tokens])[0]
        rows = logits - np.logaddexp.reduce(logits, -1, keepdims=True)
        new = [self.report(row, i) for i, row in enumerate(rows[len(prompt) - 1 : -1])]
        count = asked.get("n_probs") or asked.get("top_logprobs") or asked.get("logprobs")
        timings = {"draft_n": drafted} if drafted else {}
        if path == "/completion":
            entries = {"completion_probabilities": self.entries(tokens, new, count, asked)}
            return (entries if count else {}) | {
                "content": text,
                "tokens": tokens,
                "stop": True,
                "stop_type": "limit" if reason == "length" else "eos",
                "tokens_evaluated": len(prompt),
                "timings": timings,
            }
        chat = path == "/v1/chat/completions"
        choice = {"index": 0, "finish_reason": reason, "logprobs": None}
        choice |= {"message": {"role": "assistant", "content": text}} if chat else {"text": text}
        if count and (chat or self.dialect == "llama.cpp"):
            choice["logprobs"] = {"content": self.entries(tokens, new, count, asked)}
        elif count and asked.get("echo"):
            echoed = [None, *rows[: len(prompt) - 1], *new]
            choice["logprobs"] = self.legacy(prompt + tokens, echoed, count, asked)
            choice["text"] = "".join(TEXTS[token] for token in prompt) + text
        elif count:
            choice["logprobs"] = self.legacy(tokens, new, count, asked)
        usage = {"prompt_tokens": len(prompt), "completion_tokens": len(tokens)}
        reply = {"model": "served-toy", "choices": [choice], "usage": usage}
        if self.dialect in ("vllm", "sglang") and asked.get("return_token_ids"):
            choice["token_ids"] = tokens
            (reply if chat else choice)["prompt_token_ids"] = prompt
        if self.dialect == "vllm" and (listed := asked.get("prompt_logprobs")):
            ranked = [_ranked(row, t, listed) for row, t in zip(rows, prompt[1:], strict=False)]
            choice["prompt_logprobs"] = [None, *ranked]
        if self.dialect == "sglang" and drafted:
            reply["sglext"] = {"spec_tokens_details": {"spec_num_proposed_drafts": drafted}}
        return reply | ({"timings": timings} if self.dialect == "llama.cpp" else {})

    def spelled(self, token, asked):
        by_id = self.dialect == "vllm" and asked.get("return_tokens_as_token_ids")
        return f"token_id:{token}" if by_id else TEXTS[token]

    def entries(self, tokens, rows, count, asked):
        def entry(token, row):
            known = {"id": int(token)} if self.dialect == "llama.cpp" else {}
            data = list(TEXTS[token].encode()) if token > EOS else []
            return known | {
                "token": self.spelled(token, asked),
                "bytes": data,
                "logprob": row[token],
            }

        return [
            entry(token, row) | {"top_logprobs": [entry(t, row) for t in np.argsort(-row)[:count]]}
            for token, row in zip(tokens, rows, strict=True)
        ]

    def legacy(self, tokens, rows, count, asked):
        def top(token, row):  # vLLM lists the chosen token first, wherever it ranks
            listed = [token] * (self.dialect == "vllm") + list(np.argsort(-row)[:count])
            return {self.spelled(t, asked): row[t] for t in listed}

        pairs = list(zip(tokens, rows, strict=True))
        return {
            "tokens": [self.spelled(token, asked) for token in tokens],
            "token_logprobs": [None if row is None else row[token] for token, row in pairs],
            "top_logprobs": [None if row is None else top(token, row) for token, row in pairs],
        }


def _ranked(row, token, count):
    listed = [token, *np.argsort(-row)[:count]]
    return {str(t): {"logprob": row[t], "rank": int((row >= row[t]).sum())} for t in listed}


def skip_pauses(monkeypatch):
    """Make the waits between retries take no time, and return a list that collects them."""
    waited = []

    class Instant(threading.Event):
        def wait(self, timeout):
            waited.append(timeout)

    monkeypatch.setattr("losscheck.subjects.http.Event", Instant)
    return waited


@contextmanager
def serving(stand_in):
    """Yield the URL at which `stand_in` answers."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.answer(lambda path: stand_in.get(path))

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            self.answer(lambda path: stand_in.post(path, body))

        def answer(self, respond):
            given = self.headers.get("Authorization")
            if stand_in.key and given != f"Bearer {stand_in.key}":
                status, body, *rest = 401, {"error": {"message": f"wrong key in {given}"}}
            else:
                status, body, *rest = respond(self.path.partition("?")[0])
            content = (body if isinstance(body, str) else json.dumps(body)).encode()
            self.send_response(status)
            for name, value in ({"Content-Length": len(content)} | dict(*rest)).items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(content)

        def log_message(self, *_):
            pass

    class Listener(ThreadingHTTPServer):
        request_queue_size = 256

    with Listener(("127.0.0.1", 0), Handler) as server:
        server.handle_error = lambda *_: None  # a client that gave up has closed its socket
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
