"""Attention and losses."""

from . import attention, losses

__all__ = ["attention", "losses"]
