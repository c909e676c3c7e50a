"""Every file format, written and read back. Knows no model and no engine."""
