"""Observing a program from outside its code: the agent behind `optap run`, and the control socket."""
