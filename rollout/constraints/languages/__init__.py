"""Regular languages: patterns, automata over characters, and their spellings in bytes."""
