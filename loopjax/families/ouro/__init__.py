"""Ouro (Zhu et al. 2025)."""
