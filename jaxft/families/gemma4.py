"""Gemma 4 as it is published: the text model beside towers for images and sound."""

from jaxft.families.tower import WithTower

FAMILY = WithTower(
    text_types=("gemma4_text",),
    auto_class="AutoModelForCausalLM",
    parts=("vision_tower", "embed_vision", "audio_tower", "embed_audio"),
)
