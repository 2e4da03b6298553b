"""The interface and the training of sequence models that are not recurrent, such as transformers."""
