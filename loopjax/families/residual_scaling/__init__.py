"""Residual scaling for looped blocks (arXiv 2606.18524)."""
