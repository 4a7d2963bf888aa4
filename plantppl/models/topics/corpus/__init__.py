"""Cubes to documents: chunked reading, labels and the vocabulary."""
