"""The transforms that spread a model over ranks. Private, and free of Lightning."""
