"""HRM-Text (arXiv 2605.20613)."""
