"""Where the time of an artifact goes, layer by layer, against the peak of its device."""
