"""Ranks, their groups, and the rows that pass between them."""

from .group import Group
from .groups import Groups, init

__all__ = ["Group", "Groups", "init"]
