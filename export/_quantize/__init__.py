"""Turns a graph's float weights into codes and scales."""
