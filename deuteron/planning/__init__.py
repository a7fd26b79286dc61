"""Choosing where each layer runs: `parallel="auto"`, and the cost model behind it.

Reading order: `work` reads flops, bytes and messages off a recording, and a `machine` turns them
into seconds, at rates that come from `measuring`. A `rehearsal` does that for a whole step, on
ranks that need not exist, and `prices` for one layer or link of an `outline`. `layouts` picks each
layer's placement by `elimination`. A `candidate` adds the stages of a `partition` and
recomputation, and `search` compares candidates. What it finds is a `plan`.
"""
