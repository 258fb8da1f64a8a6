"""Mixed precision, by rewriting a traced program."""
