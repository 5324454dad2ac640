"""The one decoder, and what goes into it and comes out."""
