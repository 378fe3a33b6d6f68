"""What follows a run from outside the graph."""
