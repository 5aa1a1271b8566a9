"""The losses that run a model's last layer themselves, and so never hold all its logits."""
