"""Gates, readouts and early exit. They take a step function, and know no transformer."""
