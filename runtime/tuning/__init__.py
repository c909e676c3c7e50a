"""Tries the changes that could make a model faster, and measures each. See docs/tune.md."""

from runtime.comparing.answers import Floors
from runtime.tuning.models import subject_of_file
from runtime.tuning.results import Trial
from runtime.tuning.runners import LiteRTRunner, OnnxRunner
from runtime.tuning.search import check_options, tune_subjects
from runtime.tuning.subject import Subject

__all__ = [
    "Floors",
    "LiteRTRunner",
    "OnnxRunner",
    "Subject",
    "Trial",
    "check_options",
    "subject_of_file",
    "tune_subjects",
]
