"""One check, from the replays to the verdict and its cause. It keeps no state of a run."""
