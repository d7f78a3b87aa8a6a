"""Rows that hold several documents, or padding: finding the documents, and attending within each."""
