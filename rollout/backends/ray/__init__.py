"""Several workers on Ray, each with a backend of its own, behind the interface of one."""
