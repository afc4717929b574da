"""Attention, recurrent layers and losses."""
