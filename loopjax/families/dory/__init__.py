"""Dory: a looped transformer whose stream stays near the unit sphere."""
