"""LoopFormer."""
