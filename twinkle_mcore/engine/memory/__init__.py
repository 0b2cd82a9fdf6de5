"""What a rank needs of its device's memory, worked out from the config, and the choices that follow from it."""
