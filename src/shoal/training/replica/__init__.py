"""A replica's part in its job: the quorum, two-phase commit, state transfer and checkpoints."""
