"""Recipes, packaged so that `--config NAME` finds them from any folder."""
