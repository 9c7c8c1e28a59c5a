"""One file an experiment: its points, what it measures, and its report."""
