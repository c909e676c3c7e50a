"""Fine-tuning on the numpy backend, in steps that every observer can watch."""

from runtime.training.results import Epoch, Evaluation
from runtime.training.trainer import Trainer

__all__ = ["Epoch", "Evaluation", "Trainer"]
