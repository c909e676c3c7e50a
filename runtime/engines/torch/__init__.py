"""PyTorch modules, for `tap`. Only `engine` may be imported before the application has imported torch."""
