"""Losses. Each maps float32 logits and labels, [batch, classes], to a loss per cell.

A label is 0 (negative), in (0, 1] (positive with that confidence) or -1 (unknown: no loss and
no gradient).
"""
