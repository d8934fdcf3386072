"""A user's images: from folders or a table, through the decoder, to a data set."""
