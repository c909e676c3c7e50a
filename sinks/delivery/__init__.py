"""How records get from serving threads to a writer thread."""
