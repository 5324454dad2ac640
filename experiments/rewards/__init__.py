"""GRPO on chains of lookups that are longer than any that the model was taught."""
