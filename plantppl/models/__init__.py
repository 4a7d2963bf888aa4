"""The built-in model families, one package each."""
