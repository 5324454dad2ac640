"""Retrofitted recurrence (arXiv 2511.07384): Huginn's loop around a Llama's blocks."""
