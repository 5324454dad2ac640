"""OLMoE (arXiv 2409.02060)."""
