"""Experiments as LBANN's prototext. The schema derives from the classes' own arguments.

`messages` has the schema, `writing` and `reading` convert objects, and `files` holds the text.
"""

from deuteron.proto.files import load_prototext, save_prototext
from deuteron.proto.reading import Experiment, from_proto
from deuteron.proto.writing import to_proto

__all__ = ["Experiment", "from_proto", "load_prototext", "save_prototext", "to_proto"]
