"""Decides what a table's columns and cells mean, the same way for every kind of table."""
