"""The module path that pickled reports of version 0.1 refer to."""
