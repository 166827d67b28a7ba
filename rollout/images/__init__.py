"""Images in prompts. Pillow is imported only when the first one is read."""

from rollout.images.decoding import Image, load_image
from rollout.images.shown import ShownImage, prefix_keys

# In these, an image only gives its placeholders their embeddings, and positions and attention are those of text.
# The tests compare each with a plain forward pass.
IMAGE_MODEL_TYPES = ("idefics3", "llava", "llava_next", "smolvlm")

__all__ = ["IMAGE_MODEL_TYPES", "Image", "ShownImage", "load_image", "prefix_keys"]
