"""Runs a graph after each pass, and checks that its results have not changed."""
