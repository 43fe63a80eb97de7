"""How each kind of object is saved and restored. `table` lists the kinds."""
