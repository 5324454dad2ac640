"""Nanbeige: Llama's layers, run twice."""
