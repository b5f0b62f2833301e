"""From a checkpoint's files to packed weights, with every tensor accounted for."""
