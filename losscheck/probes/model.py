"""A probe as the judges see it: a model that `score` can read, in float64 or in half precision."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from losscheck.models.devices import dtype_name, resolve_dtype
from losscheck.models.loading import ModelCopies, load_config
from losscheck.models.precision import ScoringModel, WideningLinear
from losscheck.probes.families import checkpoint
from losscheck.probes.forward import Network
from losscheck.probes.layout import Checkpoint
from losscheck.probes.tokens import EOS_ID

if TYPE_CHECKING:
    from losscheck.probes.folder import Probe


class ProbeModel(ScoringModel):
    """A target and its draft differ only in the output layer, so they share one `Network`."""

    def __init__(self, config: Any, source: Checkpoint, network: Network) -> None:
        self.config, self.dtype = config, network.dtype
        self._source, self._network = source, network
        weight = torch.tensor(source.weights["lm_head.weight"], dtype=self.dtype)
        layer = nn.Linear if self.dtype == torch.float64 else WideningLinear
        self._head = layer(weight.shape[1], len(weight), bias=False, device="meta")
        self._head.weight = nn.Parameter(weight, requires_grad=False)

    def get_input_embeddings(self) -> nn.Module:
        return self._network.embedding

    def get_output_embeddings(self) -> nn.Module:
        return self._head

    def rounded(self, dtype: torch.dtype) -> "ProbeModel":
        return ProbeModel(self.config, self._source, Network(self._source, dtype))

    def final_states(self, inputs: Sequence[Sequence[int]], first_rows: Sequence[int]) -> Tensor:
        return self._network.final_states(inputs, first_rows)


class ProbeCopies(ModelCopies):
    """Its precise copy computes in float64. These copies score tokens, and cannot generate."""

    def __init__(self, name: str, source: Checkpoint, network: Network, dtype: Any) -> None:
        super().__init__(name, "cpu")
        self._in_memory = True
        config = load_config(name)
        if dtype:
            config.dtype = dtype_name(resolve_dtype(dtype))
        precise = ProbeModel(config, source, network)
        vars(self).update(precise=precise, config=config, eos_token_ids=(EOS_ID,))
        self.draft: ProbeCopies | None = None

    @classmethod
    def of_probe(cls, probe: "Probe", dtype: Any = None) -> "ProbeCopies":
        target, draft = checkpoint(probe.family), checkpoint(probe.family, draft=True)
        network = Network(target)
        copies = cls(str(probe.paths["target"]), target, network, dtype)
        copies.draft = cls(str(probe.paths["draft"]), draft, network, dtype)
        return copies
