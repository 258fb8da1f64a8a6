"""Tools that read or rewrite a traced program."""
