"""Lightning's loops: how they fetch, count, log and decide."""
