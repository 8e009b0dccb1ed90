"""Learn a network for each mode of a plant, from its equations or from recorded transitions."""
