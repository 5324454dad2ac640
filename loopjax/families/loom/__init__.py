"""LOOM (arXiv 2610.01153): a recipe for looping experts many times."""
