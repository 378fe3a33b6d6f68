"""Tags images over HTTP."""
