"""One trainer for each model family. Each fits, fine-tunes and exports one component of a release."""
