"""What a run keeps in its folder: its record, checkpoints and metrics."""
