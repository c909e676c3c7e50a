"""How records get from serving threads to a writer thread, and what that thread needs from its process.

`optap run` loads `at_exit` and `resources` at start-up, without this file, so they import only the standard
library and each other.
"""
