"""Fine-tuning on the numpy backend, in steps that every observer can watch."""

from runtime.training.trainer import Trainer

__all__ = ["Trainer"]
