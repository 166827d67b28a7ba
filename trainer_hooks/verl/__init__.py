"""verl 0.9.1: `batches` makes its `DataProto`, `agent_loop` samples on its servers, and `engine` replays the masks.

verl loads the last two by name, in different processes, so this imports none of them.
"""
