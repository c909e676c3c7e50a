"""A summary as lines and tables, for a terminal, for `print` and for a notebook."""
