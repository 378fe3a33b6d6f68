"""Files become rows and columns here. What the columns mean is for `columns` to decide."""
