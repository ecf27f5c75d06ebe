"""The parts that several strategies share."""
