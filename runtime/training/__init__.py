"""Fine-tuning on the numpy backend, in steps that every observer can watch."""

from runtime.training.judging import Evaluation
from runtime.training.trainer import Epoch, Trainer

__all__ = ["Epoch", "Evaluation", "Trainer"]
