"""From tensors to calls of the core. Nothing here knows of gradients."""
