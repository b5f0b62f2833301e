"""Makes a model's MoE layers, with the experts, or the slices of them, that this rank holds."""

from collections.abc import Callable
from types import SimpleNamespace

from fastdeploy_rocm.model_executor.layers.config import MoeSpec
from fastdeploy_rocm.model_executor.layers.linear import fp32_weight
from fastdeploy_rocm.model_executor.layers.mlp import FfnParts, Ffns
from fastdeploy_rocm.model_executor.layers.remote import RemoteFfn
from fastdeploy_rocm.model_executor.loader.plan import LoadPlan
from fastdeploy_rocm.model_executor.loader.stored import Part
from fastdeploy_rocm.parallel_config import share

from .exchanges import AllToAll, Disaggregated, Gathered
from .moe import Exchange, FusedMoE


class MoeBuilder:
    def __init__(self, plan: LoadPlan, spec: MoeSpec) -> None:
        self._plan, self._spec, groups = plan, spec, plan.groups
        ep, alone = groups.ep, groups.world.block(1)
        self._slots = share(spec.experts, ep.rank % groups.config.ep_size, groups.config.ep_size)
        self._exchange: Exchange
        # The groups within which a routed expert, and the shared one, are sliced.
        if groups.config.afd_config:
            shared = plan.shared(RemoteFfn, groups, spec.hidden)
            self._exchange = Disaggregated(groups, spec, plan.balanced, shared)
            self._sliced = (alone, alone)
        elif groups.config.layer_mode == "all2all":
            self._exchange, self._sliced = AllToAll(groups, spec, plan.balanced), (alone, alone)
        elif ep.world_size > 1:
            self._exchange, self._sliced = Gathered(ep, self._slots), (alone, ep)
        else:
            self._exchange, self._sliced = Gathered(groups.tp, None), (groups.tp, groups.tp)

    def layer(
        self,
        index: int,
        router: str,
        expert: Callable[[int], FfnParts],
        bias: Part | None = None,
        shared: FfnParts | None = None,
    ) -> FusedMoE:
        plan, spec = self._plan, self._spec
        for each in range(spec.experts):
            plan.check(expert(each))
        balanced = plan.balanced
        held = balanced.held(index) if balanced else self._slots
        layer = FusedMoE(
            spec,
            index,
            fp32_weight(plan, [Part(f"{router}.weight", (spec.experts, spec.hidden))]),
            fp32_weight(plan, [bias]) if bias else None,
            Ffns(plan, list(map(expert, held)), self._sliced[0]),
            Ffns(plan, [shared], self._sliced[1]) if shared else None,
            self._exchange,
        )
        if balanced:
            plan.reserved_bytes += balanced.add_layer(
                index, layer.experts.weights.tensors() if layer.experts.count else []
            )
            if not balanced.solves:  # the routing op then splits an expert's picks, and counts them
                eplb_config = SimpleNamespace(redundant_experts_num=balanced.redundant)
                layer.redundant_table_manger = balanced.tables
                layer.fd_config = SimpleNamespace(eplb_config=eplb_config)
        return layer
