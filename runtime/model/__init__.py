"""A model as data, and the formats of the files that hold one."""
