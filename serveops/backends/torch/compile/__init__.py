"""Support for torch.compile. Importing this package does not import torch."""
