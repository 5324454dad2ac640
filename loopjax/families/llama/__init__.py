"""Llama and the models that share its layout, such as SmolLM2."""
