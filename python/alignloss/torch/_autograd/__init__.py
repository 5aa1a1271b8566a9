"""How a loss gets its gradient, and how compilers and exporters come to see it."""
