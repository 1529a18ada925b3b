"""Finding what in a script would otherwise change the result in silence."""
