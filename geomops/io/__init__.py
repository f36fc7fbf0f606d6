"""Files of meshes, clouds, sampled fields and bodies."""
