"""What a model takes, and samples of it from files."""
