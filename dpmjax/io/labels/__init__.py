"""What all formats of labels share: listing, parsing, pairing with photos, and splits."""
