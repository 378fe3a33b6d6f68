"""The keywords of photo managers: within photos, and in XMP sidecars."""
