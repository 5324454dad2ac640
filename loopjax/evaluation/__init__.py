"""Scores of a language model on benchmarks and text."""
