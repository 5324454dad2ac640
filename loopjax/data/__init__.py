"""Text: documents, tokenizers and token stores."""
