"""Faults that published looped models have shipped with, looked for in seconds."""
