"""Each test here runs twice: on a GPU, and on the CPU while the default device is another.

In the second run, a tensor made without naming its device lands on "meta" and breaks the test,
just as it would land on the CPU and break a run on a GPU.
"""

import pytest
import torch
import transformers.models.gpt2.modeling_gpt2  # noqa: F401  (imported under the usual default)

_NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, _NO_GPU])])
def device(request):
    with torch.device("meta" if request.param == "cpu" else "cpu"):
        yield torch.empty(0, device=request.param).device
