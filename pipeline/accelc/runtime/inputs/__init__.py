"""Turns images and text into a model's inputs. Only these modules need Pillow, tokenizers or chardet."""
