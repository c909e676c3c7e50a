"""From a model and its backends to plans, and the choice among plans for each run."""
