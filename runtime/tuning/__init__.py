"""Tries the changes that could make a model faster, and measures each. See docs/tune.md."""

from runtime.comparing.answers import Floors
from runtime.tuning.models import subject_of_file
from runtime.tuning.results import Trial
from runtime.tuning.search import check_options, tune_subjects
from runtime.tuning.subject import Subject
from runtime.tuning.trials import private_folder

__all__ = [
    "Floors",
    "Subject",
    "Trial",
    "check_options",
    "private_folder",
    "subject_of_file",
    "tune_subjects",
]
