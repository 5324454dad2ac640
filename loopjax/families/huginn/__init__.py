"""Huginn (Geiping et al. 2025)."""
