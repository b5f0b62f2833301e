"""What an FFN rank keeps of a model under AFD."""

from collections.abc import Sequence

import paddle
from paddle import Tensor

from fastdeploy_rocm.distributed.dp_utils import TokenLayout

from .batch import Batch
from .decoder import CausalLM, Delta, resolved


class FfnSide:
    """Takes the steps of `CausalLM.forward` that involve FFNs, with no tokens of its own."""

    def __init__(self, model: CausalLM) -> None:
        self.config, self._ffns = model.config, [layer.mlp for layer in model.layers]

    def forward(self, stages: Sequence[tuple[Batch, TokenLayout]], caches: object) -> list[Tensor]:
        layouts = [layout for _, layout in stages]
        nothing = layouts[0].tp.device.empty([0, self.config.hidden_size], paddle.bfloat16)
        deltas: list[Delta] = [None] * len(layouts)
        for ffn in self._ffns:
            for index, layout in enumerate(layouts):
                resolved(deltas[index])
                deltas[index] = ffn.serve(
                    nothing, layout.of_outputs if ffn is self._ffns[-1] else layout
                )
        for delta in deltas:
            resolved(delta)
        layouts[0].stage.settle_all()
        return []
