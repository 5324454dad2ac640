"""The one loop over any step function, its plans, edits and observers."""
