"""Other frameworks' models as graph modules."""
