"""Which operators became slower or faster between two logs."""
