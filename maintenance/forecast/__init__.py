"""What is expected to happen: the present, played forward through the rules. It only reads."""
