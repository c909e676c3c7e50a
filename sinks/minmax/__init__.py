"""Recorded ranges: onert's minmax.bin, and a companion for what its layout lacks."""
