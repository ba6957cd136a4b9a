"""What a row consists of, and turning what users write into columns."""
