"""Ranks, their groups, and the rows that pass between them."""

import fastdeploy_rocm.model_executor  # noqa: F401  (imports Paddle quietly, and checks it)

from .group import Group
from .groups import Groups, init

__all__ = ["Group", "Groups", "init"]
