"""CTC prefix scores: our own scorer, and the ones that we put behind ESPnet's and SpeechBrain's."""
