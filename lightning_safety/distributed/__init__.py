"""The mesh, the collectives, and how the ranks' hosts agree. Private, and free of Lightning."""
