"""A reader for each format of labels. None of them looks for photos: see `io.labels`."""
