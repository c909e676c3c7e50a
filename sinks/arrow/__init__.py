"""The Arrow log: its schema, writer and reader."""
