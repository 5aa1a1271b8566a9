"""The insides of the NumPy API. Other front ends share its checks and CTC's second derivative."""
