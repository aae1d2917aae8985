"""What makes a schedule's steps legal, the steps that only a GPU has, and their stored form."""
