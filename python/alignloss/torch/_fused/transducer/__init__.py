"""`linear_rnnt_loss`: a joiner and its loss, over just the nodes that paths use."""
