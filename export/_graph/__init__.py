"""Building a graph, and finding the weights in one."""
