"""Faults in an engine's sampler, and in how it reads a request."""

import random
from dataclasses import replace

from losscheck.probes.circuits import Array
from losscheck.reference.engine.api import Api, Json
from losscheck.reference.engine.requests import Params, Sequence
from losscheck.reference.engine.sampler import Round, Sampler


class OmittedTemperatureIsGreedy(Api):
    def parse(self, body: Json) -> Params:
        return super().parse({"temperature": 0} | body if body.get("top_k", 0) > 0 else body)


class TemperatureOff(Api):
    def parse(self, body: Json) -> Params:
        return super().parse(body | {"temperature": 1.03 * body.get("temperature", 1)})


class PenaltiesNeverApplied(Sampler):
    def penalised(
        self, logits: Array, params: Params, sequence: Sequence, drafts: list[int]
    ) -> Array:
        return logits


class PenaltiesMissDrafts(Sampler):
    def penalised(
        self, logits: Array, params: Params, sequence: Sequence, drafts: list[int]
    ) -> Array:
        return super().penalised(logits, params, sequence, [])


class TemperatureLostInVerification(Sampler):
    def verify(self, round: Round) -> list[int]:
        unit = {"temperature": float(round.params.temperature > 0)}
        return super().verify(replace(round, params=round.params.model_copy(update=unit)))


class FirstDraftUnverified(Sampler):
    def accepts(self, round: Round, depth: int, ratio: float) -> bool:
        return depth == 0 or super().accepts(round, depth, ratio)


class SeedIgnored(Sampler):
    def stream(self, params: Params, index: int) -> random.Random:
        return random.Random()


class UnseededRepeat(Sampler):
    def stream(self, params: Params, index: int) -> random.Random:
        return super().stream(params.model_copy(update={"seed": params.seed or 0}), index)


class ChoicesShareAStream(Sampler):
    def stream(self, params: Params, index: int) -> random.Random:
        return super().stream(params, 0)


class MaskKeepsBlockStart(Sampler):
    def allowed(self, regex: str, output: list[int], drafts: list[int]) -> list[int]:
        return super().allowed(regex, output, [])


class GrammarMissesFirstStep(Sampler):
    """The grammar is not advanced by the token with which it begins."""

    def allowed(self, regex: str, output: list[int], drafts: list[int]) -> list[int]:
        return super().allowed(regex, output[1:], drafts)
