"""Where settings come from: the command line, a recipe, a ZeRO JSON or a launcher."""
