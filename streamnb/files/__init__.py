"""Files as people save them, to chunks of events. `reader.read_events` is the way in.

A format's module finds each event's parts and leaves the values as they were written. The reader
then applies one set of rules for names and values to whatever format they came from.
"""
