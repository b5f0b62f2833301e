"""FastDeploy's routing ops under the name of its module. They run on the CPU too."""

from .routing import moe_redundant_topk_select, moe_topk_select, noaux_tc, noaux_tc_redundant

__all__ = ["moe_redundant_topk_select", "moe_topk_select", "noaux_tc", "noaux_tc_redundant"]
