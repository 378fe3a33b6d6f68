"""The report: one page to judge a model and its labels in."""
