"""Checks the devices, and finds the settings at which they train fastest."""
