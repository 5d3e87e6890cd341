"""The experiments of "Bounding Part Scores for Rapid Detection with Deformable Part Models"."""
