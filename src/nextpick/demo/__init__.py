"""`nextpick demo`: the real commands as child processes, with traffic and a live view of the recommendations."""
