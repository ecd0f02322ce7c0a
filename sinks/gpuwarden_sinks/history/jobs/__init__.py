"""Jobs and pods that have ended: what each cost, and what its owner can learn from it."""
