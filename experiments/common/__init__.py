"""What several of the shipped studies measure."""
