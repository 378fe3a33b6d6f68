"""Plumbing shared by every package: errors, files, command lines, process set-up."""
