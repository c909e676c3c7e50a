"""Diagnosis: a function for each rule that turns figures into a finding, a note or a cause."""
