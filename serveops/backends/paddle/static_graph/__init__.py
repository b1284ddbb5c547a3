"""Support for Paddle's static graphs: `to_static`, static mode and saved graphs.

`activation`, `op_builder` and `view_copies` are imported by eager programs too, so they import
nothing private from Paddle at module level. `activation` loads the other modules on demand.
"""
