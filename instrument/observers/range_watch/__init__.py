"""Notices when traffic leaves the ranges that a model was calibrated for.

`baseline` says what each tensor was like in calibration, and `expectation` turns that into limits.
`window` compares a model's recent runs with those, `findings` words the result, and `watch` is the observer.
"""
