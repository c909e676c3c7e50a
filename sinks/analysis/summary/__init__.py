"""Where a model's time goes."""
