"""Paths on a disk or in a bucket, the rule for output folders, and format versions."""
