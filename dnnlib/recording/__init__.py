"""Record once, then replay.

Reading order: `tape` notes the calls, `passes`, `ordering` and `fusion` rewrite them, `placement`
gives temporaries their addresses, and `program` binds and replays the result.
"""
