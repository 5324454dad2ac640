"""The sources of examples that the trainer can be given."""
