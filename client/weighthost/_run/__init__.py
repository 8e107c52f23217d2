"""Running a program that is not edited on shared weights."""
