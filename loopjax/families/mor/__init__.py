"""Mixture-of-Recursions (Bae et al. 2025)."""
