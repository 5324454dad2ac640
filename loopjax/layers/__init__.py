"""What a block is made of. Layers know nothing of loops."""
