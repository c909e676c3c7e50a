"""Fine-tuning on the numpy backend, in steps that every observer can watch."""

from runtime.training.trainer import Epoch, Evaluation, Trainer

__all__ = ["Epoch", "Evaluation", "Trainer"]
