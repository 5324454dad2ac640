"""What a job would need of TPUs or GPUs, found by compiling it without them."""
