"""`joint_rnnt_loss`: any joiner and its loss, a chunk of time at a time."""
