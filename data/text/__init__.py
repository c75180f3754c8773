"""Files of text and of tokens, as samples for a language model."""
