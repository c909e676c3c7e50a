"""What a sink needs from its process: a real thread, and a last moment before the end.

`optap run` loads these modules at start-up, so they import only the standard library and each other.
"""
