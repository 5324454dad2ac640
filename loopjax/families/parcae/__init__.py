"""Parcae (arXiv 2604.12946)."""
