"""The check that the ranks' loaders divide a data set between them."""
