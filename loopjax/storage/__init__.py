"""Paths on a disk or in a bucket, and the rule for output folders."""
