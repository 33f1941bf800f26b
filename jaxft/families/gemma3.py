"""Gemma 3 from 4B up: the text model beside a vision tower."""

from jaxft.families.tower import WithTower

FAMILY = WithTower(text_types=("gemma3_text",), auto_class="AutoModelForCausalLM")
