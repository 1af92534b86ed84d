# The default scheduler solves an integer program at each step, and stalls on a large grid.
scheduler: greedy
rerun-incomplete: true
