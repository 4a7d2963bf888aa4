"""Delimited text and workbooks to typed columns."""
