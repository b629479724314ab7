"""Reading notes and labelled sentences, and splitting them."""
