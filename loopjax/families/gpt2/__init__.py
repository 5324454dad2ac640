"""GPT-2 (Radford et al. 2019), a plain transformer."""
