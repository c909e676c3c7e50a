"""optap's own runtime, after onert: it plans a model, and runs it operator by operator on backends."""
