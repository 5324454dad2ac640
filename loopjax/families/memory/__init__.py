"""Adaptive loops with memory."""
