"""Making the DTensors on our meshes act as the whole tensors that they stand for."""
