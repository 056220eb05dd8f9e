"""The records of a study, and the tables and pages that are rendered from them."""
