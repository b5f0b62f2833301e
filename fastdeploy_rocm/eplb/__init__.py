"""Expert load balancing. Only what runs on ranks, and `simulate`, imports Paddle.

In shapes, E counts experts, P slots and N ranks. R is P - E, and slot s is on rank s // (P / N).
"""

from .placement import check_layout, initial_placement, invert_placement
from .planner import rebalance_experts

__all__ = ["check_layout", "initial_placement", "invert_placement", "rebalance_experts"]
