"""Each test file here replays a reported failure with the real libraries, and shows its remedy."""
