"""Showing work in a notebook: the live view of the page, with a static table behind it."""
